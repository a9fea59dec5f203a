direct_includes = include_directories('.', '../../proto/op')
direct_map = files('libattnd-direct.map')

direct_library = shared_library(
  'attnd-direct',
  'direct.c',
  include_directories: direct_includes,
  dependencies: [card, lowering],
  link_args: '-Wl,--version-script=' + meson.current_source_dir() / 'libattnd-direct.map',
  link_depends: direct_map,
  version: meson.project_version(),
  install: true,
)
libattnd_direct = declare_dependency(link_with: direct_library, include_directories: direct_includes)

install_headers('attnd_direct.h')
import('pkgconfig').generate(
  name: 'attnd-direct',
  description: 'Fused attention on the caller\'s own GPU stream',
  libraries: ['-L${libdir}', '-lattnd-direct'],
)
