# What can be checked of Hopper's kernels without the card.
if 'sm_90a' not in gpu_targets
  subdir_done()
endif

test('hopper-launch', executable('test_launch', 'test_launch.c', dependencies: [check, gpu_kernels]))

hopper_builds = []
hopper_code = []
foreach build : gpu_builds
  # The two types differ in nothing that the assembler could mind, and in little that the model could.
  name = build['name']
  if build['target'] == 'sm_90a' and not name.contains('fp16')
    hopper_code += build['code']
    hopper_builds += build
  elif build['target'] == 'sm_90a' and (name.contains('_64') or name.endswith('_128'))
    hopper_builds += build
  elif build['target'] == 'sm_80' and name in ['mask', 'small']
    hopper_builds += build
  endif
endforeach
test('hopper-assemble', find_program('assemble.sh'), args: hopper_code, timeout: 300)

# The model runs on the stand-in's fibers, of which sanitizers know nothing.
if host_machine.cpu_family() != 'x86_64' or get_option('b_sanitize') != 'none'
  subdir_done()
endif

hopper_models = []
foreach build : hopper_builds
  hopper_models += custom_target(
    input: build['source'],
    output: build['name'] + '.so',
    depfile: build['name'] + '.d',
    command: [
      gpu_compiler,
      ['-I' + meson.current_source_dir() / 'model', '-D__NVPTX__', '-O1', '-ffp-contract=off', '-fPIC', '-shared'],
      gpu_c_flags,
      build['defines'],
      ['-MD', '-MF', '@DEPFILE@', '@INPUT@', '-o', '@OUTPUT@', '-lm'],
    ],
    build_by_default: true,
  )
endforeach

test(
  'hopper-kernels',
  executable(
    'test_kernels',
    files('../standin/fiber.c', 'model/chip.c', 'model/memory.c', 'test_kernels.c'),
    c_args: ['-O3', '-fcf-protection=none'],
    dependencies: [check, gpu_kernels, libm, lowering, reference, cc.find_library('dl', required: false)],
    export_dynamic: true,
  ),
  args: meson.current_build_dir(),
  depends: hopper_models,
  timeout: 300,
)
