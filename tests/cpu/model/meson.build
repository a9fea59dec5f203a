# The AVX-512 and AMX kernels on modelled instructions. Linked ahead of the real builds, these take their place.
model_flags = avx2 + ['-Wno-psabi']
model_builds = {
  'amx': ['-D__AVX512F__', '-D__AVX512BF16__', '-D__AMX_BF16__'],
  'avx512bf16': ['-D__AVX512F__', '-D__AVX512BF16__'],
  'avx512': ['-D__AVX512F__'],
}

model_libraries = [
  static_library(
    'cpu-model',
    files('amx.c', 'avx512.c'),
    c_args: model_flags,
    include_directories: root,
    override_options: ['optimization=2'],
    build_by_default: false,
  ),
]
foreach name, macros : model_builds
  model_libraries += static_library(
    'cpu-model-' + name,
    files('../../../kernels/cpu/simd/kernels.c'),
    c_args: model_flags + macros + ['-DCPU_TEST_BUILD', '-DCPU_KERNELS=cpu_kernels_' + name, '-ffp-contract=fast'],
    include_directories: [include_directories('.'), root],
    override_options: ['optimization=1'],
    build_by_default: false,
  )
endforeach
cpu_model = declare_dependency(sources: files('processor.c'), link_whole: model_libraries)
