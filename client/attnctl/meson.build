jansson = dependency('jansson')

attnctl_system_sources = files(os_name / 'clients.c', os_name / 'command_line.c', os_name / 'output.c', os_name / 'terminal.c')
if is_windows
  attnctl_system_sources += files('windows/doctor.c')
  attnctl_system_dependencies = [card]
else
  attnctl_system_sources += files('linux/doctor_files.c', 'linux/doctor_gpus.c')
  attnctl_system_dependencies = []
endif

# Apart from the commands, so that tests and fuzzers can link the readers alone.
tensor_files_library = static_library(
  'tensor_files',
  files(os_name / 'file.c', 'files/npy.c', 'files/safetensors.c', 'files/stored.c'),
  dependencies: [jansson, os, reference],
)
tensor_files = declare_dependency(link_with: tensor_files_library, dependencies: [jansson, os, reference])

attnctl = executable(
  'attnctl',
  files(
    'bench.c',
    'cache.c',
    'doctor.c',
    'doctor/check.c',
    'doctor/environment.c',
    'files/output.c',
    'flags.c',
    'inputs.c',
    'main.c',
    'measure.c',
    'metadata.c',
    'metrics.c',
    'prefixes.c',
    'progress.c',
    'report.c',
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
  attnctl_system_sources,
  program_resources,
  dependencies: [libattnd, msgpack, tensor_files, attnctl_system_dependencies],
  install: true,
  # Wherever the tree is put, it finds its library. Under /usr there is no need, and distributions forbid it.
  install_rpath: get_option('prefix') == '/usr' ? '' : '$ORIGIN/..' / get_option('libdir'),
)
