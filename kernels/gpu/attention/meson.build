# The variants of the portable attention kernels: a module each, so that a card loads only those that it runs.
# launch.c spells the same names, and each family's shapes.h has their shapes.

gpu_modules += {'name': 'bwd_stats', 'source': 'attention/bwd_stats.c'}

# Without IEEE mode's signalling NaNs, a maximum is one instruction rather than three.
attention_amd_flags = ['-Xclang', '-default-function-attr', '-Xclang', 'amdgpu-ieee=false']

foreach pass, source : {
  'forward': 'forward.c',
  'decode': 'decode.c',
  'queries': 'backward.c',
  'keys': 'backward.c',
  'bias': 'bias.c',
}
  # [the end of the name, WIDTH, GENERAL]
  classes = [['fallback', 0, 1]]
  foreach width : pass == 'bias' ? [] : [64, 128, 256]
    classes += [['@0@_general'.format(width), width, 1]]
    if pass != 'decode'
      classes += [['@0@'.format(width), width, 0]]
    endif
  endforeach

  foreach type : ['fp16', 'bf16', 'fp32']
    foreach class : type == 'fp32' ? [classes[0]] : classes
      # Those that would spill otherwise.
      rematerialize = {
        'rdna3': source == 'backward.c' and class[0] == '256_general',
        'ampere': pass == 'decode' or class[0] == '128' or (pass == 'forward' and class[0] == '256_general'),
      }
      # On NVIDIA these have blocks of four waves, which leave registers for three to a multiprocessor.
      small = pass == 'decode' ? class[1] in [64, 128] : source == 'backward.c' and class[0] == '64'
      gpu_modules += {
        'name': '_'.join(pass, type, class[0]),
        'source': 'attention' / source,
        'defines': [
          'PASS=PASS_' + pass.to_upper(),
          'TYPE=TYPE_' + type.to_upper(),
          'WIDTH=@0@'.format(class[1]),
          'GENERAL=@0@'.format(class[2]),
        ],
        'threads': {'cdna2': 512, 'rdna3': 512, 'ampere': small or pass == 'decode' ? 128 : 256},
        'resident': {'cdna2': 2, 'rdna3': 2, 'ampere': small ? 3 : 1},
        'flags': {
          'cdna2': attention_amd_flags,
          'rdna3': attention_amd_flags + (rematerialize['rdna3'] ? ['-DGPU_REMATERIALIZE'] : []),
          'ampere': rematerialize['ampere'] ? ['-DGPU_REMATERIALIZE'] : [],
        },
      }
    endforeach
  endforeach
endforeach
