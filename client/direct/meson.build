direct_includes = include_directories('.', '../../proto/op')
direct_map = files('libattnd-direct.map')

if is_windows
  direct_linking = {
    'vs_module_defs': custom_target(input: direct_map, output: 'direct.def', command: [list_exports, '@INPUT@'], capture: true),
  }
else
  direct_linking = {
    'link_args': '-Wl,--version-script=' + meson.current_source_dir() / 'libattnd-direct.map',
    'link_depends': direct_map,
    'version': meson.project_version(),
  }
endif

direct_library = shared_library(
  'attnd-direct',
  'direct.c',
  'page_table.c',
  'self_test.c',
  'slabs.c',
  include_directories: direct_includes,
  dependencies: [card, lowering, self_test],
  install: true,
  kwargs: direct_linking,
)
libattnd_direct = declare_dependency(link_with: direct_library, include_directories: direct_includes)

install_headers('attnd_direct.h')
import('pkgconfig').generate(
  name: 'attnd-direct',
  description: 'Fused attention on the caller\'s own GPU stream',
  libraries: ['-L${libdir}', '-lattnd-direct'],
)
