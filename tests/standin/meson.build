# The stand-in for the HIP library, and beside it a host build of each AMD module. It defines:
#   standin_library   the library, for --hip-library or to link with
#   standin_targets   a code target of each tile layer that is built, on which the kernels' tests run
#   standin_device_targets  those of them on which the tests of the device layer and the daemon run too
#   standin_depends   what a test that uses it must depend on
#   standin_modules   the host builds, by NAME.TARGET, for a test that needs only some

standin_flags = ['-march=x86-64-v3', '-fcf-protection=none']
standin_targets = []
standin_device_targets = []
standin_depends = []
standin_modules = {}
if host_machine.cpu_family() != 'x86_64'
  subdir_done()
endif

# Sanitizers know nothing of its fibers. It checks kernels' accesses itself.
standin_library = shared_library(
  'hip-standin',
  files(
    'access.c',
    'block.c',
    'call.c',
    'device.c',
    'fiber.c',
    'lds.c',
    'memory.c',
    'module.c',
    'region.c',
    'sharing.c',
    'standin.c',
    'stream.c',
    'wave.c',
  ),
  c_args: standin_flags + ['-O3', '-ffp-contract=fast', '-fno-sanitize=all', '-fno-semantic-interposition'],
  link_args: ['-Wl,--no-as-needed', '-lm', '-Wl,-z,nodelete', '-Wl,-Bsymbolic-functions', '-Wl,-z,noexecstack'],
  include_directories: root,
  dependencies: [os, cc.find_library('dl', required: false)],
)
standin_depends += standin_library

# Loaded by this name, it passes for the copy of HIP that a process already has.
standin_alias = custom_target(
  input: standin_library,
  output: 'libamdhip64-standin.so',
  command: [find_program('ln'), '-sf', '@PLAINNAME@', '@OUTPUT@'],
  build_by_default: true,
)
standin_depends += standin_alias

# As in PyTorch's wheels, its file lacks the name that it is opened by.
standin_depends += shared_module('amd_comgr', 'comgr.c', link_args: '-Wl,-soname,libamd_comgr-standin.so.3')

# The address sanitizer's instrumentation, without its run-time library: each access calls a hook in access.c.
# Vectorising would join accesses that are apart on the card.
standin_kernel_flags = standin_flags + [
  '-O1',
  '-fPIC',
  '-fvisibility=hidden',
  '-fno-vectorize',
  '-fno-slp-vectorize',
  '-fno-math-errno',
  '-Wno-psabi',
  '-include',
  'tests/standin/builtins.h',
  '-fsanitize=kernel-address',
]
foreach setting : [
  'instrumentation-with-call-threshold=0',
  'memory-access-callback-prefix=lane_',
  'kernel-mem-intrinsic-prefix',
  'recover=0',
  'stack=0',
  'globals=0',
  'opt-stack',
]
  standin_kernel_flags += ['-mllvm', '-asan-' + setting]
endforeach

# A tile layer has one host build. It is named for its first chip, and has the shapes of the first that is built.
built_as = {}
foreach layer : ['cdna', 'rdna2', 'rdna3', 'rdna4']
  members = []
  foreach target, family : gpu_families
    members += family.startswith(layer) ? target : []
  endforeach
  foreach target : members
    if target in gpu_targets
      standin_targets += target
      built_as += {target: members[0]}
      # Those tests do not depend on the tile layer, so one for each size of wave is enough.
      if standin_device_targets.length() == 0 or layer == 'rdna3'
        standin_device_targets += target
      endif
      break
    endif
  endforeach
endforeach

# The tests spend nine tenths of the kernels' time in these classes, and in the modules that have no class.
# The others would take longer to optimise than they take to run.
much_run = ['64', '64_general', 'fallback']

foreach build : gpu_builds
  if build['target'] not in standin_targets
    continue
  endif
  target = built_as[build['target']]
  stem = build['name'] + '.' + target
  variant = build['name'].split('_fp16_')[-1].split('_bf16_')[-1].split('_fp32_')[-1]
  object = custom_target(
    input: build['source'],
    output: stem + '.o',
    depfile: stem + '.d',
    command: [
      gpu_compiler,
      gpu_c_flags,
      standin_kernel_flags,
      variant in much_run or variant == build['name'] ? [] : ['-O0', '-DKERNEL_INLINE=static inline'],
      build['defines'],
      '-D__@0@__'.format(target),
      ['-MD', '-MF', '@DEPFILE@', '-c', '@INPUT@', '-o', '@OUTPUT@'],
    ],
  )
  module = custom_target(
    input: object,
    output: stem + '.so',
    command: [gpu_lld, '-shared', '-Bsymbolic', '@INPUT@', '-o', '@OUTPUT@'],
    build_by_default: true,
  )
  standin_depends += module
  standin_modules += {stem: module}
endforeach

standin_check = dependency('check', required: get_option('tests'), disabler: true)
test_standin = executable(
  'test_standin',
  'test_standin.c',
  include_directories: root,
  link_with: standin_library,
  dependencies: [standin_check, os],
)
foreach build : gpu_builds
  if build['name'] == 'probe' and build['target'] in standin_targets
    test('standin-' + build['target'], test_standin, args: [build['target'], build['code']], depends: standin_depends)
  endif
endforeach
