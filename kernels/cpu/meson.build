# The vector code is compiled once for each instruction set; isa.c picks among the builds at run time.
cpu_builds = {'portable': []}
cpu_processor = files('processor_other.c')
if host_machine.cpu_family() == 'x86_64'
  cpu_processor = files('processor_x86_64.c')
  avx2 = ['-mavx2', '-mfma', '-mf16c']
  avx512 = avx2 + ['-mavx512f', '-mavx512bw', '-mavx512dq', '-mavx512vl']
  cpu_builds += {
    'avx2': avx2,
    'avx512': avx512,
    'avx512bf16': avx512 + ['-mavx512bf16'],
    'amx': avx512 + ['-mavx512bf16', '-mamx-tile', '-mamx-bf16'],
  }
endif

# Without optimisation nothing stays in a register, and every test that computes would be slow.
# With ASan, -O2 would more than double the time to compile.
cpu_optimization = get_option('b_sanitize').contains('address') ? '1' : '2'
cpu_macros = {'avx2': '__AVX2__', 'avx512': '__AVX512F__', 'avx512bf16': '__AVX512BF16__', 'amx': '__AMX_BF16__'}

cpu_libraries = []
foreach name, flags : cpu_builds
  optimization = cpu_optimization
  if get_option('b_sanitize') != 'none'
    flags += '-DCPU_TEST_BUILD'
    # A sanitized build is for this machine's tests, so what cannot run here is only made to link.
    if name in cpu_macros and cc.get_define(cpu_macros[name], args: '-march=native') == ''
      flags += '-fno-sanitize=all'
      optimization = '0'
    endif
  endif
  cpu_libraries += static_library(
    'cpu-' + name,
    'simd/kernels.c',
    c_args: flags + no_coverage + ['-DCPU_KERNELS=cpu_kernels_' + name, '-ffp-contract=fast'],
    include_directories: root,
    override_options: ['optimization=' + optimization],
  )
endforeach

cpu_kernels = declare_dependency(
  link_with: static_library(
    'cpu',
    files('isa.c', 'plan.c', 'runner.c', 'scratch.c', 'team.c'),
    cpu_processor,
    link_with: cpu_libraries,
    dependencies: os,
  ),
  dependencies: os,
)
