project(
  'attnd',
  'c',
  version: '0.1.0',
  license: 'MIT',
  meson_version: '>=1.0.0',
  default_options: ['c_std=gnu11', 'warning_level=2', 'buildtype=debugoptimized'],
)

cc = meson.get_compiler('c')
add_project_arguments(
  '-D_GNU_SOURCE',
  '-DATTND_VERSION="@0@"'.format(meson.project_version()),
  '-Wmissing-prototypes',
  '-Wshadow',
  '-fvisibility=hidden',
  language: 'c',
)
# For arithmetic, where a fuzzer's counters would find nothing and slow the tests.
no_coverage = []
if get_option('fuzzers')
  add_project_arguments('-fsanitize=fuzzer-no-link', language: 'c')
  no_coverage = ['-fno-sanitize=fuzzer-no-link']
endif
root = include_directories('.')

threads = dependency('threads')
libm = cc.find_library('m', required: false)
msgpack = dependency('msgpack-c', 'msgpack')

subdir('proto/op')
subdir('os')
subdir('proto/wire')
program_resources = []
if is_windows
  subdir('packaging/windows')
endif
subdir('client')
if not get_option('library_only')
  subdir('kernels')
  subdir('driver')
  subdir('reference')
  subdir('self_test')
  subdir('daemon')
  subdir('client/direct')
  subdir('client/attnctl')
  if not is_windows
    subdir('client/python')
    subdir('packaging')
    subdir('systemd')
  endif
  if get_option('tests').allowed()
    subdir('tests')
  endif
endif
