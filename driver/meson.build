# One GPU and a stream on it: what the daemon's GPU device and direct mode share.
card = declare_dependency(
  link_with: static_library(
    'card',
    files('card.c', 'cuda.c', 'driver.c', 'hip.c', 'shareable.c', 'stream.c', 'tdr.c', 'zluda.c'),
    dependencies: gpu_kernels,
    pic: true,
  ),
  dependencies: [gpu_kernels, os],
)
