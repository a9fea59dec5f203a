"""What vLLM's wheel for CUDA lacks to decode greedily on a CPU: the small kernels of its model runner, and a
platform that honours the choice of a backend. None of it touches attention."""

from unittest import mock

import torch


def _requests(indexes, offsets):
    """For each request of a batch: its place there, its index in the runner's tables, and its tokens."""
    bounds = offsets.tolist()
    return [(place, index, slice(*bounds[place : place + 2])) for place, index in enumerate(indexes.tolist())]


def gather_block_table(tables, batch_tables, indexes, page_counts, _padded_count):
    for place, index in enumerate(indexes.tolist()):
        batch_tables[place, : page_counts[index]] = tables[index, : page_counts[index]]


def compute_slot_mapping(tables, slots, indexes, offsets, positions, page_size, is_enabled, no_slot):
    slots[:] = no_slot
    for _, index, tokens in _requests(indexes, offsets) if is_enabled else ():
        entries, rows = positions[tokens] // page_size, positions[tokens] % page_size
        slots[tokens] = tables[index, entries] * page_size + rows


def prepare_prefill_inputs(ids, _next_ids, indexes, offsets, all_ids, prompt_lengths, computed):
    for _, index, tokens in _requests(indexes, offsets):
        if computed[index] < prompt_lengths[index]:
            ids[tokens] = all_ids[index].narrow(0, int(computed[index]), len(ids[tokens]))


def prepare_pos_seq_lens(indexes, offsets, computed, positions, lengths):
    lengths[len(indexes) :] = 0
    for place, index, tokens in _requests(indexes, offsets):
        first, end = int(computed[index]), int(computed[index]) + tokens.stop - tokens.start
        positions[tokens], lengths[place] = torch.arange(first, end), end


def combine_sampled_and_draft_tokens(ids, indexes, latest_ids, offsets, lengths, prompt_lengths, *_drafts):
    last_tokens = offsets[1 : len(indexes) + 1].long() - 1
    is_decode = lengths[: len(indexes)] > prompt_lengths[indexes]
    ids[last_tokens[is_decode]] = latest_ids.flatten()[indexes[is_decode]].int()
    return last_tokens


def post_update(
    indexes, computed, latest_ids, _counts, sampled, sampled_counts, _rejected, offsets, all_ids, totals
):
    for place, index, tokens in _requests(indexes, offsets):
        computed[index] += tokens.stop - tokens.start
        for token in sampled[place, : sampled_counts[place]].tolist():
            latest_ids[index] = all_ids[index, totals[index]] = token
            totals[index] += 1


def gumbel_sample(logits, *_):
    return logits.argmax(-1)


def _chosen_backend(selected_backend, attn_selector_config, num_heads=None):
    """As the platforms for ROCm and CUDA do."""
    options = attn_selector_config._asdict()
    if reasons := selected_backend.get_class().validate_configuration(device_capability=None, **options):
        raise ValueError(f"{selected_backend} is not valid: {reasons}")
    return selected_backend.get_path()


def install():
    from vllm.platforms.cpu import CpuPlatform

    # On x86 vLLM insists on Triton, so it is told that it has that, and is given the runner of other CPUs.
    configure = mock.patch("vllm.triton_utils.HAS_TRITON", True)(CpuPlatform.check_and_update_config)
    CpuPlatform.check_and_update_config = staticmethod(configure)
    CpuPlatform.uses_standalone_cpu_model_runner = staticmethod(lambda: True)
    CpuPlatform.get_attn_backend_cls = staticmethod(_chosen_backend)
    torch.ops._C.init_cpu_memory_env = lambda _nodes: None

    from vllm import _cpu_ops

    kernels = gather_block_table, compute_slot_mapping, prepare_prefill_inputs, prepare_pos_seq_lens
    for kernel in (*kernels, combine_sampled_and_draft_tokens, post_update, gumbel_sample):
        setattr(_cpu_ops, f"{kernel.__name__}_cpu", kernel)
