device_sources = files(
  'cpu.c',
  'gpu/copier.c',
  'gpu/gpu.c',
  'gpu/mapping.c',
  'gpu/pool.c',
  'gpu/slot.c',
  'gpu/stage.c',
  'gpu/transfer.c',
  'gpu/work.c',
)
device_dependencies = [card, cpu_kernels, lowering]

devices = declare_dependency(
  link_with: static_library('devices', device_sources, dependencies: device_dependencies),
  dependencies: device_dependencies,
)
