#!/usr/bin/env python3
"""Holds the AMD code objects of a build to what docs/amd.md says of them.

usage: test_isa.py BUILD CHIP [TEST...]
"""

import dataclasses
import functools
import gc
import itertools
import re
import sys
import unittest
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "scripts"))

from isa.chip import CHIPS
from isa.estimate import estimate
from isa.job import Job, causal_job, decode_job, plan_of
from isa.listing import Kind, embedded_code_objects, kernels_in
from isa.memory import lds_cycles

BUILD, CHIP = Path(sys.argv[1]), CHIPS[sys.argv[2]]

# The least matrix share in fp16, in percent, by dim and options. None leaves a job out, for CI's time.
TARGETS = ("gfx90a", "gfx1100", "gfx942", "gfx950", "gfx1030", "gfx1200")
LEAST_SHARES = {
    (64,): (70, 78, 53, 36, 82, 69),
    (128,): (82, 87, 69, 53, 92, 80),
    (128, "backward"): (55, 55, 50, 40, 64, 57),
    (128, "mask"): (73, 80, 58, 42, 89, 72),
    (128, "dropout"): (55, 70, 37, 23, 82, 56),
    (128, "bias"): (73, 80, None, None, None, None),
    (128, "causal"): (70, 80, None, None, None, None),
    (64, "mask"): (60, 71, None, None, None, None),
    (64, "bias"): (60, 71, None, None, None, None),
    (40,): (53, 60, None, None, None, None),
    (80,): (62, 68, None, None, None, None),
    (96,): (75, 82, None, None, None, None),
    (160,): (82, 86, None, None, None, None),
    (512,): (80, 77, None, None, None, None),
    (512, "backward"): (55, 53, None, None, None, None),
}


@functools.cache
def estimate_of(job):
    """At small dims only some waves fetch rows, so a quick estimate would be too low."""
    quick = job.queries == job.keys == Job.keys and job.dim > 64
    return estimate(CHIP, job, plan_of(BUILD, CHIP, job), quick)


def short_decode_job(dim):
    return dataclasses.replace(decode_job("fp16", dim), keys=64)


def every_kernel():
    return kernels_in(*embedded_code_objects(BUILD, CHIP))


class Method(unittest.TestCase):
    def test_bank_conflicts_are_counted(self):
        for stride, cycles in ((0, 1), (4, 1), (8, 2), (128, 32), (132, 1)):
            addresses = tuple(lane * stride for lane in range(32))
            self.assertEqual(lds_cycles(addresses, 4, False), (cycles, 1))

    def test_the_waves_compute_each_product_of_their_block_once(self):
        job = Job("fp16", 128)
        (run,) = estimate_of(job).runs
        self.assertEqual(run.whole.matrix_macs * run.weight, job.necessary_macs)
        self.assertEqual(run.loop.matrix_macs * 4, run.whole.matrix_macs)


class Scratch(unittest.TestCase):
    def test_no_kernel_uses_scratch_memory(self):
        kernels = every_kernel()
        self.assertGreater(len(kernels), 0)
        self.assertEqual(
            {k.module: k.scratch_bytes for k in kernels if k.scratch_bytes or k.has_dynamic_stack}, {}
        )


class Barriers(unittest.TestCase):
    """The stand-in cannot see this, and clang 19 gets it wrong if it is left to itself."""

    LDS_DONE = re.compile(r"lgkmcnt\(0\)|s_wait_\w*dscnt (0x)?0$")

    def barriers_reached_with_lds_in_flight(self, kernel):
        code = kernel.instructions
        ahead = [place + 1 for place, i in enumerate(code) if i.kind in (Kind.LDS_READ, Kind.LDS_WRITE)]
        reached = set()
        while ahead:
            place = ahead.pop()
            i = code[place]
            if place in reached or i.opcode == "s_endpgm" or self.LDS_DONE.search(str(i)):
                continue
            reached.add(place)
            ahead += [kernel.places[i.target]] if "branch" in i.opcode else []
            ahead += [] if i.opcode == "s_branch" else [place + 1]
        return [str(code[place]) for place in reached if code[place].opcode.startswith("s_barrier")]

    def test_a_wave_has_finished_with_lds_when_it_reaches_one(self):
        kernels = [
            kernel for kernel in every_kernel() if re.search("bf16_64(_general)?$|fp16_128$", kernel.module)
        ]
        self.assertGreater(len(kernels), 0)
        for kernel in kernels:
            with self.subTest(kernel.module):
                self.assertEqual(self.barriers_reached_with_lds_in_flight(kernel), [])


class Ordering(unittest.TestCase):
    """A block hands data to another by counting itself in with an atomic, between two barriers."""

    # A die of gfx942 or gfx950 writes its own L2 cache back, and waits until it has emptied it.
    STORES_DONE, CACHE_EMPTIED = {
        "gfx90a": (r"s_waitcnt .*vmcnt\(0\)", "buffer_wbinvl1"),
        "gfx942": (
            r"buffer_wbl2 sc1\n(.*\n)*s_waitcnt .*vmcnt\(0\)",
            r"buffer_inv sc1\n(.*\n)*s_waitcnt vmcnt\(0\)",
        ),
        "gfx1030": ("s_waitcnt_vscnt null, 0x0", "buffer_gl1_inv"),
        "gfx1200": (r"s_wait_storecnt\w* 0x0", "global_inv scope:SCOPE_DEV"),
    }[{"gfx950": "gfx942", "gfx1100": "gfx1030"}.get(CHIP.code_target, CHIP.code_target)]

    def around_each_atomic(self):
        kernels = every_kernel()
        found = []
        for kernel in (kernel for kernel in kernels if not re.match("forward|queries|keys", kernel.module)):
            code = kernel.instructions
            found += [(kernel, code[:n], code[n:]) for n, i in enumerate(code) if "_atomic_add" in i.opcode]
        self.assertTrue(any(kernel.module.startswith("decode") for kernel, _, _ in found))
        return found

    def test_every_wave_waits_for_its_stores_and_the_reader_empties_its_cache(self):
        def text(instructions):
            return "\n".join(f"{i.opcode} {i.operands}" for i in instructions)

        for kernel, before, after in self.around_each_atomic():
            with self.subTest(kernel.module):
                barrier = max(n for n, i in enumerate(before) if i.kind is Kind.BARRIER)
                every_wave = itertools.takewhile(
                    lambda i: i.kind is not Kind.GLOBAL_STORE and "branch" not in i.opcode,
                    reversed(before[:barrier]),
                )
                self.assertRegex(text(reversed(list(every_wave))), self.STORES_DONE)
                self.assertRegex(
                    text(itertools.takewhile(lambda i: i.kind is not Kind.BARRIER, after)), self.CACHE_EMPTIED
                )


class Loops(unittest.TestCase):
    def check_each(self, check, passes=((), ("backward",))):
        for job in itertools.starmap(Job, itertools.product(("fp16", "bf16"), (64, 128), passes)):
            for run in estimate_of(job).runs:
                with self.subTest(run.launch.kernel.module):
                    check(run)

    def test_a_simd_holds_two_waves(self):
        self.check_each(lambda run: self.assertGreaterEqual(run.waves, 2))

    def test_no_bank_conflicts(self):
        self.check_each(lambda run: self.assertEqual(run.whole.conflict_factor, 1))

    def test_tiles_are_loaded_128_bits_at_a_time(self):
        """The keys pass also loads its queries' statistics, a word in each lane."""

        def check(run):
            sizes = {i.parts[1] for i, _ in run.loop.instructions if i.kind is Kind.GLOBAL_LOAD}
            self.assertEqual(sizes, {4, 16} if run.launch.kernel.module.startswith("keys") else {16})

        self.check_each(check)

    def test_all_of_a_steps_products_run_while_a_load_is_in_flight(self):
        def after_the_wait_for_the_first(code):
            """Loads end in order, and a wait says how many of them may be left."""
            loads = 0
            for place, i in enumerate(code):
                loads += i.kind is Kind.GLOBAL_LOAD
                left = re.search(r"(?:vmcnt\(|loadcnt(_dscnt)? )(\w+)", str(i))
                if left and int(left[2], 0) >> (8 if left[1] else 0) < loads:
                    return code[place:]
            self.fail("nothing waits for a load")

        def check(run):
            for trace in run.loop.traces:
                code = [executed.instruction for executed in trace] * 2
                for place in (place for place, i in enumerate(code[: len(trace)]) if i.is_wide_load):
                    step = code[place : code.index(code[place], place + 1)]
                    self.assertNotIn(Kind.MATRIX, [i.kind for i in after_the_wait_for_the_first(step)])

        self.check_each(check)

    def test_forward_writes_to_lds_only_what_it_loads(self):
        """So P does not pass through it."""

        def moved_bytes(run, kind):
            return sum(i.parts[0] * i.parts[1] * n for i, n in run.loop.instructions if i.kind is kind)

        def check(run):
            self.assertEqual(moved_bytes(run, Kind.LDS_WRITE), moved_bytes(run, Kind.GLOBAL_LOAD))
            self.assertEqual(run.loop.count(Kind.SHUFFLE), 0)

        self.check_each(check, [()])

    def test_a_usual_step_masks_nothing(self):
        """A mask takes a comparison for each score, and a score takes one exponential."""

        def check(run):
            comparisons = sum(n for opcode, n in run.loop.opcodes().items() if opcode.startswith("v_cmp"))
            self.assertLess(comparisons, run.loop.count(Kind.TRANSCENDENTAL) / 4)

        self.check_each(check)

    def test_dropout_draws_each_block_once_with_whole_products(self):
        """Eight scores take a block, and a block 20 products of 64 bits, of which four may be shared."""
        (run,) = estimate_of(Job("fp16", 128, ("dropout",))).runs
        products = sum(n for opcode, n in run.loop.opcodes().items() if re.match("v_mad_(co_)?u64", opcode))
        blocks = run.loop.count(Kind.TRANSCENDENTAL) / 8
        self.assertTrue(16 <= products / blocks <= 20, products / blocks)

    def test_decode_reads_k_and_v_once_with_two_waves_a_simd(self):
        for dim in (64, 128, 256, 576):
            with self.subTest(dim):
                decode = estimate_of(short_decode_job(dim))
                self.assertEqual(decode.kv_reads, 1)
                self.assertGreaterEqual(decode.runs[0].waves, 2)


class Shares(unittest.TestCase):
    def test_each_job_reaches_its_share(self):
        for (dim, *options), shares in LEAST_SHARES.items():
            if (least := shares[TARGETS.index(CHIP.code_target)]) is None:
                continue
            with self.subTest(dim=dim, options=options):
                if options == ["causal"]:
                    share = estimate_of(causal_job("fp16", dim)).whole_share
                else:
                    share = estimate_of(Job("fp16", dim, tuple(options))).loop_share
                self.assertGreaterEqual(100 * share, least)

    def test_bf16_is_about_as_fast(self):
        """RDNA2 has no dot product for it, and takes over twice the instructions."""
        for options in ((), ("backward",)):
            with self.subTest(options):
                fp16, bf16 = (estimate_of(Job(dtype, 128, options)).loop_share for dtype in ("fp16", "bf16"))
                self.assertGreaterEqual(bf16, 0.4 * fp16 if CHIP.code_target == "gfx1030" else fp16 - 0.05)


if __name__ == "__main__":
    gc.disable()  # the traces are kept to the end, and searching them for cycles takes a third of the time
    unittest.main(argv=sys.argv[:1] + sys.argv[3:])
