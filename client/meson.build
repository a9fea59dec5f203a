client_sources = files(
  'lib/attnd.c',
  'lib/buffer.c',
  'lib/client.c',
  'lib/connection.c',
  'lib/fork.c',
  'lib/inspect.c',
  'lib/prefix.c',
  'lib/prepared.c',
  'lib/proxy.c',
  'lib/queue.c',
  'lib/request.c',
  'lib/run.c',
  'lib/sequence.c',
  'lib/slab.c',
  'lib/staging.c',
)
public_headers = include_directories('.', '../proto/op')
client_dependencies = proto

client_objects = static_library(
  'client',
  client_sources,
  include_directories: [root, public_headers],
  dependencies: client_dependencies,
  pic: true,
)

if is_windows
  client_library = shared_library(
    'attnd',
    link_whole: client_objects,
    vs_module_defs: custom_target(input: 'lib/attnd.map', output: 'attnd.def', command: [list_exports, '@INPUT@'], capture: true),
    dependencies: client_dependencies,
  )
  libattnd = declare_dependency(link_with: client_library, include_directories: [root, public_headers])
  subdir_done()
endif

client_library = shared_library(
  'attnd',
  link_whole: client_objects,
  link_args: '-Wl,--version-script=' + meson.current_source_dir() / 'lib/attnd.map',
  link_depends: 'lib/attnd.map',
  dependencies: client_dependencies,
  version: meson.project_version(),
  soversion: 0,
  install: true,
)
libattnd = declare_dependency(link_with: client_library, include_directories: [root, public_headers])

client_archive = custom_target(
  input: [client_objects, proto_wire_library, os_library, proto_op_library],
  output: 'libattnd.a',
  command: [
    [find_program('lib/seal-archive'), '@OUTPUT@', find_program('objcopy'), find_program('ar')],
    [cc.cmd_array(), '-Wl,--whole-archive', '@INPUT0@', '-Wl,--no-whole-archive', '@INPUT@'],
  ],
  build_by_default: true,
  install: true,
  install_dir: get_option('libdir'),
)

install_headers('attnd.h', '../proto/op/attnd_op.h')
# msgpack is named by its flag, not required by its package, which users of the shared library need not have.
import('pkgconfig').generate(
  client_library,
  name: 'attnd',
  description: 'Client of the attnd attention daemon',
  libraries_private: [msgpack.version().version_compare('>=6') ? '-lmsgpack-c' : '-lmsgpackc', '-pthread'],
)
