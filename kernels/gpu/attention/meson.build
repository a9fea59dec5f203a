# The variants of the portable attention kernels: a module each, so that a card loads only those that it runs.
# launch.c spells the same names, and shape.h has their shapes.

gpu_modules += {'name': 'notes', 'source': 'attention/notes.c'}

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
  forms = [['wide', 0, 1]]
  foreach width : pass == 'bias' ? [] : [64, 128, 256]
    forms += [['@0@_general'.format(width), width, 1]]
    if pass != 'decode'
      forms += [['@0@'.format(width), width, 0]]
    endif
  endforeach

  foreach type : ['fp16', 'bf16', 'fp32']
    foreach form : type == 'fp32' ? [forms[0]] : forms
      # Those that would spill otherwise.
      frugal = {
        'rdna3': source == 'backward.c' and form[0] == '256_general',
        'ampere': pass == 'decode' or form[0] == '128' or (pass == 'forward' and form[0] == '256_general'),
      }
      # On NVIDIA these have blocks of four waves, which leave registers for three to a multiprocessor.
      small = pass == 'decode' ? form[1] in [64, 128] : source == 'backward.c' and form[0] == '64'
      gpu_modules += {
        'name': '_'.join(pass, type, form[0]),
        'source': 'attention' / source,
        'defines': [
          'PASS=PASS_' + pass.to_upper(),
          'TYPE=TYPE_' + type.to_upper(),
          'WIDTH=@0@'.format(form[1]),
          'GENERAL=@0@'.format(form[2]),
        ],
        'threads': {'cdna': 512, 'rdna3': 512, 'ampere': small or pass == 'decode' ? 128 : 256},
        'resident': {'cdna': 2, 'rdna3': 2, 'ampere': small ? 3 : 1},
        'flags': {
          'cdna': attention_amd_flags,
          'rdna3': attention_amd_flags + (frugal['rdna3'] ? ['-DGPU_FRUGAL'] : []),
          'ampere': frugal['ampere'] ? ['-DGPU_FRUGAL'] : [],
        },
      }
    endforeach
  endforeach
endforeach
