device_sources = files('cpu.c', 'gpu.c', 'lane.c', 'loan.c', 'pool.c', 'stage.c', 'task.c', 'transfer.c')
device_dependencies = [card, cpu_kernels, lowering]

devices = declare_dependency(
  link_with: static_library('devices', device_sources, dependencies: device_dependencies),
  dependencies: device_dependencies,
)
