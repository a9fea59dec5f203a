# The host code that plans launches.
gpu_host_sources = files(
  'attention/backward_method.c',
  'attention/dbias_method.c',
  'attention/forward_method.c',
  'attention/head_splits.c',
  'attention/launch.c',
  'attention/short_backward_method.c',
  'attention/splits.c',
  'mask/launch.c',
  'modules.c',
  'plan.c',
  'small/copy.c',
  'small/small.c',
)

# A module is one source, compiled with one set of defines for each target of its families.
#
#   name      what gpu_module_find() knows it by
#   source    from this folder
#   families  of amd_families, 'ampere' and 'hopper'; default: all but the last. Hopper runs Ampere's too.
#   embed     false for a module that only tests load
#   uniform_branches  false keeps out an option that saves registers on AMD; see embed/meson.build
#   defines   ['NAME=VALUE', ...]
#   threads   the most in a block of any of its kernels, which the source sees as GPU_THREADS; default: 256
#   resident  how many blocks (NVIDIA, to a multiprocessor) or waves (AMD, to a SIMD) its registers must
#             leave room for; default: 1
#   flags     more for clang
#
# Each of the last four may instead be a dictionary by family, where 'amd' stands for AMD's that are not named.
cdna_families = ['cdna2', 'cdna3', 'cdna4']
amd_families = cdna_families + ['rdna2', 'rdna3', 'rdna4']
gpu_modules = []
gpu_modules += {'name': 'small', 'source': 'small/kernels.c', 'uniform_branches': false}
gpu_modules += {'name': 'quantize', 'source': 'small/quantize.c', 'uniform_branches': false}
gpu_modules += {'name': 'mask', 'source': 'mask/kernels.c', 'threads': 128, 'uniform_branches': false}
subdir('hopper')
subdir('attention')

if get_option('tests').allowed()
  gpu_modules += {'name': 'probe', 'source': '../../tests/standin/probe.c', 'families': amd_families, 'embed': false}
  gpu_modules += {'name': 'trap', 'source': '../../tests/device/trap_kernel.c', 'embed': false}
endif

subdir('embed')

zlib = dependency('zlib')
gpu_kernels = declare_dependency(
  link_with: static_library('gpu_kernels', gpu_host_sources, gpu_embedded, dependencies: [proto_op, zlib], pic: true),
  dependencies: [proto_op, zlib],
)
