#!/usr/bin/env python3
"""Holds the AMD code objects of a build to what docs/amd.md says of them.

usage: test_isa.py BUILD CHIP [TEST...]
"""

import functools
import itertools
import re
import sys
import unittest
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "scripts"))

from isa.chip import CHIPS
from isa.estimate import passes_of
from isa.listing import Kind, embedded_code_objects, kernels_in
from isa.survey import Job

BUILD, CHIP = Path(sys.argv[1]), CHIPS[sys.argv[2]]
FORWARD_SHARE = 0.80 if CHIP.name == "gfx90a" else 0.85
BACKWARD_SHARE = 0.55
BF16_ALLOWANCE = 0.05


@functools.cache
def passes(dtype, dim):
    return passes_of(BUILD, CHIP, Job(dtype, dim, backward=True))


class Scratch(unittest.TestCase):
    def test_no_kernel_uses_scratch_memory(self):
        kernels = [kernel for path in embedded_code_objects(BUILD, CHIP) for kernel in kernels_in(path)]
        self.assertGreater(len(kernels), 0)
        self.assertEqual(
            {k.module: k.scratch_bytes for k in kernels if k.scratch_bytes or k.has_dynamic_stack}, {}
        )


class Ordering(unittest.TestCase):
    """A block hands data to another by counting itself in with an atomic, between two barriers."""

    STORES_DONE = "s_waitcnt .*vmcnt\\(0\\)" if CHIP.name == "gfx90a" else "s_waitcnt_vscnt null, 0x0"
    CACHE_EMPTIED = "buffer_wbinvl1" if CHIP.name == "gfx90a" else "buffer_gl1_inv"

    def around_each_atomic(self):
        kernels = [kernel for path in embedded_code_objects(BUILD, CHIP) for kernel in kernels_in(path)]
        found = []
        for kernel in (kernel for kernel in kernels if not re.match("forward|queries|keys", kernel.module)):
            code = kernel.instructions()
            found += [(kernel, code[:n], code[n:]) for n, i in enumerate(code) if "_atomic" in i.opcode]
        self.assertTrue(any(kernel.module.startswith("decode") for kernel, _, _ in found))
        return found

    def test_every_wave_waits_for_its_stores_and_the_reader_empties_its_cache(self):
        def text(instructions):
            return "\n".join(f"{i.opcode} {i.operands}" for i in instructions)

        for kernel, before, after in self.around_each_atomic():
            with self.subTest(kernel.module):
                barrier = max(n for n, i in enumerate(before) if i.kind is Kind.BARRIER)
                every_wave = itertools.takewhile(
                    lambda i: i.kind is not Kind.GLOBAL_STORE and i.target is None, reversed(before[:barrier])
                )
                self.assertRegex(text(every_wave), self.STORES_DONE)
                self.assertRegex(
                    text(itertools.takewhile(lambda i: i.kind is not Kind.BARRIER, after)), self.CACHE_EMPTIED
                )


class Loops(unittest.TestCase):
    def check_each(self, check, names=("forward", "backward")):
        for each in (each for dtype in ("fp16", "bf16") for dim in (64, 128) for each in passes(dtype, dim)):
            for estimate in each.estimates if each.name in names else ():
                with self.subTest(estimate.kernel.module):
                    check(estimate)

    def test_a_simd_holds_two_waves(self):
        self.check_each(lambda estimate: self.assertGreaterEqual(estimate.waves, 2))

    def test_no_bank_conflicts(self):
        def check(estimate):
            self.assertTrue(estimate.launch.accesses)
            self.assertEqual([a for a in estimate.launch.accesses if a.cycles != a.phases], [])

        self.check_each(check)

    def test_tiles_are_loaded_128_bits_at_a_time(self):
        def check(estimate):
            loads = [i for i in estimate.instructions if i.kind is Kind.GLOBAL_LOAD]
            self.assertTrue(loads)
            self.assertEqual([load for load in loads if not load.is_wide_load], [])

        self.check_each(check)

    def test_all_of_an_iterations_products_run_while_a_load_is_in_flight(self):
        def check(estimate):
            for iteration in estimate.iterations:
                products = sum(i.kind is Kind.MATRIX for i in iteration)
                for place in (place for place, i in enumerate(iteration) if i.is_wide_load):
                    onward = iteration[place + 1 :] + iteration[:place]
                    wait = next(n for n, i in enumerate(onward) if "vmcnt" in i.operands)
                    self.assertEqual(sum(i.kind is Kind.MATRIX for i in onward[:wait]), products)

        self.check_each(check)

    def test_forward_writes_to_lds_only_what_it_loads(self):
        """So P does not pass through it."""

        def check(estimate):
            written = [i.lds_parts for i in estimate.instructions if i.kind is Kind.LDS_WRITE]
            loaded_bytes = 16 * sum(i.is_wide_load for i in estimate.instructions)
            self.assertEqual(sum(parts * size for parts, size in written), loaded_bytes)
            self.assertEqual(estimate.count(Kind.SHUFFLE), 0)

        self.check_each(check, ["forward"])

    def test_a_usual_iteration_masks_nothing(self):
        """A mask takes a comparison for each score, and a score takes one exponential."""

        def check(estimate):
            comparisons = sum(i.opcode.startswith("v_cmp") for i in estimate.instructions) / len(
                estimate.iterations
            )
            self.assertLess(comparisons, estimate.count(Kind.TRANSCENDENTAL) / 4)

        self.check_each(check)

    def test_matrix_share_at_dim_128(self):
        for fp16, bf16, least in zip(
            passes("fp16", 128), passes("bf16", 128), (FORWARD_SHARE, BACKWARD_SHARE), strict=True
        ):
            with self.subTest(fp16.name):
                self.assertGreaterEqual(fp16.matrix_share, least)
                self.assertGreaterEqual(bf16.matrix_share, fp16.matrix_share - BF16_ALLOWANCE)


if __name__ == "__main__":
    unittest.main(argv=sys.argv[:1] + sys.argv[3:])
