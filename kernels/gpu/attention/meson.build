# The variants of the portable attention kernels: a module each, so that a card loads only those that it runs.
# shape.h spells the same names, and each family's shapes.h has a shape for each that is built here.

gpu_modules += {'name': 'bwd_stats', 'source': 'attention/bwd_stats.c', 'uniform_branches': false}
gpu_modules += {'name': 'reduce', 'source': 'attention/reduce.c', 'uniform_branches': false}

# Without IEEE mode's signalling NaNs, a maximum is one instruction rather than three.
attention_amd_flags = ['-Xclang', '-default-function-attr', '-Xclang', 'amdgpu-ieee=false']

plain_classes = ['48', '64', '96', '128', '160', '192', '256']
general_classes = ['64_general', '128_general', '256_general', 'fallback']
wide_classes = ['384_general', '512_general', '576_general']
fp32_classes = ['64_general', '128_general', 'fallback']
backward_classes = plain_classes + ['32_general'] + general_classes

# [the source, its classes in 16 bits, its classes in fp32]
foreach pass, built : {
  'forward': ['forward.c', backward_classes + wide_classes, fp32_classes],
  'decode': ['decode.c', general_classes, ['fallback']],
  'queries': ['backward.c', backward_classes, fp32_classes],
  'keys': ['backward.c', backward_classes, fp32_classes],
  'bias': ['bias.c', ['32_general', '64_general', '128_general', 'fallback'], ['fallback']],
}
  foreach type : ['fp16', 'bf16', 'fp32']
    fp32 = type == 'fp32'
    foreach class : built[fp32 ? 2 : 1]
      backward = built[0] == 'backward.c'
      # RDNA3 has too few registers for these.
      on_rdna3 = not (fp32 and class == '128_general') and not (backward and class == '192')
      # Those that would spill otherwise.
      rematerialize = {
        'cdna2': false,
        'rdna3': (backward and class == '256_general') or (fp32 and class == '64_general'),
        'ampere': pass == 'decode' or class == '128' or (pass == 'forward' and class in wide_classes + ['256_general']),
      }
      # On NVIDIA these have blocks of four waves, which leave registers for three to a multiprocessor.
      small = pass == 'decode' ? class in ['64_general', '128_general'] : backward and class in ['48', '64']
      flags = {}
      foreach family, wanted : rematerialize
        flags += {family: (family == 'ampere' ? [] : attention_amd_flags) + (wanted ? ['-DGPU_REMATERIALIZE'] : [])}
      endforeach
      gpu_modules += {
        'name': '_'.join(pass, type, class),
        'source': 'attention' / built[0],
        'families': ['cdna2', 'ampere'] + (on_rdna3 ? ['rdna3'] : []),
        'defines': [
          'PASS=PASS_' + pass.to_upper(),
          'TYPE=TYPE_' + type.to_upper(),
          'DIM_CLASS=CLASS_' + class.to_upper() + (fp32 ? '_FP32' : ''),
          'FALLBACK=@0@'.format((class == 'fallback').to_int()),
          'FP32=@0@'.format(fp32.to_int()),
        ],
        'threads': {'cdna2': 512, 'rdna3': 512, 'ampere': small or pass == 'decode' ? 128 : 256},
        'resident': {'cdna2': 2, 'rdna3': 2, 'ampere': small ? 3 : 1},
        'flags': flags,
      }
    endforeach
  endforeach
endforeach
