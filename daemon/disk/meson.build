if is_windows
  disk_sources = files('disk_windows.c')
  disk_dependencies = [os]
else
  disk_sources = files('disk.c', 'entry.c', 'folder_linux.c', 'index.c', 'store.c')
  disk_dependencies = [os, dependency('sqlite3', version: '>=3.31'), dependency('libxxhash', version: '>=0.8')]
endif
disk = declare_dependency(
  link_with: static_library('disk', disk_sources, dependencies: disk_dependencies),
  dependencies: disk_dependencies,
)
