# Without -Dfuzzers=true the targets are only compiled, so that they keep up with what they call.
fuzzers = {
  'packet': {'sources': ['fuzz_packet.c']},
  'session': {
    'sources': ['fuzz_session.c', 'mutator.c', 'place.c', '../support/json.c'],
    'link_args': ['-Wl,--wrap=shm_map,--wrap=shm_unmap'],
  },
  'reply': {'sources': ['fuzz_reply.c', 'place.c']},
  'entry': {'sources': ['fuzz_entry.c']},
  'npy': {'sources': ['fuzz_file.c'], 'c_args': ['-DFUZZ_NPY=1']},
  'safetensors': {'sources': ['fuzz_file.c'], 'c_args': ['-DFUZZ_NPY=0']},
}
foreach name, fuzzer : fuzzers
  build_target(
    'fuzz_' + name,
    fuzzer['sources'],
    target_type: get_option('fuzzers') ? 'executable' : 'static_library',
    c_args: fuzzer.get('c_args', []),
    link_args: ['-fsanitize=fuzzer'] + fuzzer.get('link_args', []),
    link_with: client_objects,
    include_directories: public_headers,
    dependencies: [disk, server, tensor_files],
  )
endforeach
