# Compiles gpu_modules for gpu_targets, and compresses and lists the results for modules.c to embed.

# The code target that each name in -Dgpu_targets stands for, and the family of each code target.
code_targets = {'sm_80': 'sm_80', 'sm_90a': 'sm_90a'}
gpu_families = {'sm_80': 'ampere', 'sm_90a': 'hopper'}
foreach line : import('fs').read('../chips.def').split('\nCHIP(')
  if not line.startswith('/*')
    row = line.split(', ')
    code_targets += {row[0]: row[3]}
    gpu_families += {row[3]: row[2].to_lower()}
  endif
endforeach

gpu_targets = []
foreach name : get_option('gpu_targets') == ['all'] ? code_targets.keys() : get_option('gpu_targets')
  assert(name in code_targets, 'gpu_targets: @0@ is none of @1@'.format(name, ', '.join(code_targets.keys())))
  gpu_targets += code_targets[name] in gpu_targets ? [] : code_targets[name]
endforeach
if 'sm_90a' in gpu_targets and 'sm_80' not in gpu_targets
  gpu_targets += 'sm_80'
endif

if gpu_targets.length() > 0
  names = [get_option('gpu_clang')]
  if names[0] == ''
    names = []
    foreach age : range(12)
      names += 'clang-@0@'.format(30 - age)
    endforeach
    names += 'clang'
  endif
  gpu_clang = find_program(names, version: '>=19', required: false, native: true)
  if not gpu_clang.found()
    error(
      'The GPU kernels need clang 19 or later. Install it, name it with -Dgpu_clang=PATH,',
      'or build for the CPU alone with -Dgpu_targets=',
    )
  endif
  ccache = find_program('ccache', required: false, native: true)
  gpu_compiler = ccache.found() ? [ccache, gpu_clang] : [gpu_clang]
  gpu_lld = find_program(
    run_command(gpu_clang, '-print-prog-name=ld.lld', check: true).stdout().strip(),
    required: false,
    native: true,
  )
  sed = find_program('sed', native: true)
  gzip = find_program('gzip', native: true)

  amd_cpus = run_command(gpu_clang, '--target=amdgcn-amd-amdhsa', '-nogpulib', '--print-supported-cpus', check: true)
  wanted_targets = gpu_targets
  gpu_targets = []
  foreach target : wanted_targets
    if target.startswith('sm_') or target in (amd_cpus.stdout() + amd_cpus.stderr()).split()
      gpu_targets += target
    else
      warning('Leaving out @0@, which @1@ cannot build. Name a later clang with -Dgpu_clang=PATH.'.format(target, gpu_clang.full_path()))
    endif
  endforeach
endif

gpu_c_flags = [
  '-std=gnu11',
  '-ffreestanding',
  '-Wall',
  '-Wextra',
  '-Wshadow',
  '-I' + meson.project_source_root(),
]
if get_option('werror')
  gpu_c_flags += '-Werror'
endif

# One entry for each module and family: {name, target, source, defines, code, packed}.
gpu_builds = []
gpu_code = []
foreach target : gpu_targets
  family = gpu_families[target]
  if target.startswith('gfx') and not gpu_lld.found()
    error('The AMD kernels need the ld.lld that goes with', gpu_clang.full_path() + '. Install lld.')
  endif

  foreach module : gpu_modules
    if family not in module.get('families', amd_families + 'ampere')
      continue
    endif
    settings = {}
    foreach key, fallback : {'defines': [], 'threads': 256, 'resident': 1, 'flags': []}
      value = module.get(key, fallback)
      # Meson cannot ask a value for its type, but a dictionary is printed in braces.
      by_family = '@0@'.format(value).startswith('{')
      if by_family
        value = value.get(family, family in amd_families ? value.get('amd', fallback) : fallback)
      endif
      settings += {key: value}
    endforeach

    stem = module['name'] + '.' + target
    source = files('..' / module['source'])
    defines = ['-DGPU_THREADS=@0@'.format(settings['threads']), '-DGPU_FAMILY=' + (family == 'hopper' ? 'ampere' : family)]
    foreach define : settings['defines']
      defines += '-D' + define
    endforeach
    compile = [gpu_compiler, gpu_c_flags, '-O3', defines, settings['flags']]
    # In C, a function that holds a barrier is not known to need all its threads at once. Without this the compiler
    # may copy a call into both sides of a branch, and a warp that takes both then hangs.
    compile += '-fconvergent-functions'
    compile += ['-MD', '-MF', '@DEPFILE@', '@INPUT@', '-o', '@OUTPUT@']

    # C has no attribute for launch bounds that every supported clang honours, so both branches add them.
    if target.startswith('gfx')
      compile += ['-c', '--target=amdgcn-amd-amdhsa', '-mcpu=' + target, '-nogpulib', '-mcode-object-version=4']
      # Otherwise a branch that a whole wave takes is laid out as if its lanes could part, and every value that
      # it changes needs a second set of registers. But if such a branch lies inside one that only some lanes
      # take, and a bool is set in both, the compiler may lose the bool of the other lanes.
      if module.get('uniform_branches', true)
        compile += ['-mllvm', '-structurizecfg-skip-uniform-regions']
      endif
      # A barrier on these chips need not wait for loads in flight. clang-19 assumes that it must on RDNA3.
      compile += ['-Xclang', '-target-feature', '-Xclang', '+back-off-barrier']
      # clang-19 can narrow two 64-bit products to 32 bits as it joins them in a vector, which spoils Philox.
      if gpu_clang.version().version_compare('<22')
        compile += '-fno-slp-vectorize'
      endif
      foreach bound : [
        'amdgpu-flat-work-group-size=1,@0@'.format(settings['threads']),
        'amdgpu-waves-per-eu=@0@'.format(settings['resident']),
      ]
        compile += ['-Xclang', '-default-function-attr', '-Xclang', bound]
      endforeach
      code = custom_target(
        input: custom_target(input: source, output: stem + '.o', depfile: stem + '.d', command: compile),
        output: stem + '.hsaco',
        command: [gpu_lld, '-shared', '--no-undefined', '-soname', module['name'], '@INPUT@', '-o', '@OUTPUT@'],
      )
    else
      compile += ['-S', '--target=nvptx64-nvidia-cuda', '-march=' + target]
      compile += family == 'hopper' ? '--cuda-feature=+ptx80' : '--cuda-feature=+ptx77'
      bounds = '.maxntid @0@, 1, 1 .minnctapersm @1@'.format(settings['threads'], settings['resident'])
      code = custom_target(
        input: custom_target(input: source, output: stem + '.s', depfile: stem + '.d', command: compile),
        output: stem + '.ptx',
        command: [
          [sed, '-n', '-e', 's|[[:space:]]*//.*||', '-e', '/^$/d'],
          ['-e', '/[.]entry /,/^{/s/^{/@0@ {/'.format(bounds), '-e', 'w @OUTPUT@', '@INPUT@'],
        ],
      )
    endif
    packed = custom_target(input: code, output: '@PLAINNAME@.gz', command: [gzip, '--no-name', '--keep', '--force', '@INPUT@'])
    gpu_code += module.get('embed', true) ? packed : []
    gpu_builds += {'name': module['name'], 'target': target, 'source': source, 'defines': defines, 'code': code, 'packed': packed}
  endforeach
endforeach

gpu_embedded = custom_target(output: 'embedded.h', command: [find_program('list.sh'), '@OUTPUT@', gpu_code])
