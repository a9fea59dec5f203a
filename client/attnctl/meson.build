jansson = dependency('jansson')

# Apart from the commands, so that tests and fuzzers can link the readers alone.
tensor_files_library = static_library(
  'tensor_files',
  files('files/file.c', 'files/npy.c', 'files/safetensors.c', 'files/stored.c'),
  dependencies: [jansson, os, reference],
)
tensor_files = declare_dependency(link_with: tensor_files_library, dependencies: [jansson, os, reference])

attnctl = executable(
  'attnctl',
  files(
    'bench.c',
    'doctor.c',
    'doctor/check.c',
    'doctor/environment.c',
    'doctor/gpus.c',
    'files/output.c',
    'flags.c',
    'inputs.c',
    'main.c',
    'measure.c',
    'metadata.c',
    'metrics.c',
    'progress.c',
    'report.c',
    'samples.c',
    'spot_check.c',
    'status.c',
    'submit.c',
    'submit_plan.c',
    'text.c',
    'timeout.c',
    'top.c',
    'trace.c',
    'workload.c',
  ),
  dependencies: [libattnd, msgpack, tensor_files, cc.find_library('dl', required: false)],
  install: true,
  # Wherever the tree is put, it finds its library. Under /usr there is no need, and distributions forbid it.
  install_rpath: get_option('prefix') == '/usr' ? '' : '$ORIGIN/..' / get_option('libdir'),
)
