# The variants of the portable attention kernels: a module each, so that a card loads only those that it runs.
# shape.h spells the same names. An AMD family gets those that its shapes.h has a shape for.

gpu_modules += {'name': 'bwd_stats', 'source': 'attention/bwd_stats.c', 'uniform_branches': false}
gpu_modules += {'name': 'reduce', 'source': 'attention/reduce.c', 'uniform_branches': false}

# Without IEEE mode's signalling NaNs, a maximum is one instruction rather than three.
attention_amd_flags = ['-Xclang', '-default-function-attr', '-Xclang', 'amdgpu-ieee=false']

# The text of each family's table, with the rows that it includes.
amd_shapes = {}
foreach family : amd_families
  shapes = import('fs').read('../family' / family / 'shapes.h')
  foreach quoted : shapes.split('"')
    shapes += quoted.endswith('.def') ? import('fs').read('../../..' / quoted) : ''
  endforeach
  amd_shapes += {family: shapes}
endforeach

plain_classes = ['32', '48', '64', '96', '128', '160', '192', '256']
dropout_classes = ['64_dropout', '96_dropout', '128_dropout']
general_classes = ['64_general', '128_general', '256_general', 'fallback']
wide_classes = ['384_general', '512_general']
fp32_classes = ['64_general', '128_general', 'fallback']
quantized_classes = ['64_quantized', '128_quantized', '256_quantized', 'fallback_quantized']
backward_classes = plain_classes + dropout_classes + ['32_general'] + general_classes + wide_classes

# On NVIDIA: [threads, blocks that the registers must leave room for, whether it would spill without
# GPU_REMATERIALIZE]. The rest have 256 threads and one block.
ampere_bounds = {
  'forward_64_tiny': [64, 8, true],
  'forward_32': [128, 3, false],
  'forward_64_short': [128, 3, true],
  'forward_64_dropout': [128, 3, false],
  'forward_96_dropout': [128, 3, false],
  'forward_128_dropout': [128, 3, false],
  'forward_32_general': [128, 5, true],
  'forward_64_general': [128, 4, true],
  'forward_128_general': [128, 3, true],
  'forward_160': [128, 3, true],
  'forward_192': [128, 3, true],
  'forward_256_general': [128, 2, true],
  'forward_64_quantized': [128, 2, true],
  'forward_128_quantized': [128, 2, true],
  'forward_256_quantized': [256, 1, true],
  'forward_576_quantized': [256, 1, true],
  'decode_64_general': [128, 3, false],
  'decode_128_general': [128, 2, false],
  'decode_256_general': [64, 2, true],
  'decode_64_quantized': [128, 4, false],
  'decode_128_quantized': [64, 4, false],
  'decode_256_quantized': [64, 4, true],
  'forward_256_general_fp32': [256, 1, true],
  'forward_512_general_fp32': [256, 1, true],
  'keys_128_general_fp32': [256, 1, true],
  'keys_fallback_fp32': [256, 1, true],
  'queries_fallback_fp32': [256, 1, true],
  'queries_64_dropout': [128, 3, false],
  'queries_32_general': [128, 4, true],
  'queries_64_general': [128, 3, true],
  'queries_128_general': [128, 2, true],
  'queries_384_general': [256, 1, false],
  'queries_64_general_fp32': [128, 2, true],
  'short_32_general': [128, 3, true],
  'short_64_general': [128, 2, true],
  'bias_32_general': [128, 3, true],
  'bias_64_general': [128, 3, true],
  'bias_128_general': [128, 2, true],
  'keys_32': [128, 4, false],
  'keys_48': [128, 3, false],
  'keys_64': [128, 3, false],
  'keys_64_dropout': [128, 3, true],
  'keys_96_dropout': [128, 3, false],
  'keys_128_dropout': [128, 3, false],
  'keys_32_general': [128, 3, true],
  'keys_64_general': [256, 2, true],
  'keys_384_general': [256, 1, false],
}

# [the source, its classes in 16 bits, its classes in fp32, and in fp16 alone]
foreach pass, built : {
  'forward': ['forward.c', backward_classes + ['576_general', '64_short', '64_tiny'], fp32_classes + ['256_general', '512_general'], quantized_classes + ['576_quantized']],
  'decode': ['decode.c', general_classes, ['fallback'], quantized_classes],
  'queries': ['backward.c', backward_classes, fp32_classes],
  'keys': ['backward.c', backward_classes, fp32_classes],
  'bias': ['bias.c', ['32_general', '64_general', '128_general', 'fallback'], ['fallback']],
  'short': ['short_backward.c', ['32_general', '64_general'], []],
}
  foreach type : ['fp16', 'bf16', 'fp32']
    fp32 = type == 'fp32'
    foreach class : built[fp32 ? 2 : 1] + (type == 'fp16' ? built.get(3, []) : [])
      dim_class = 'CLASS_' + class.to_upper() + (fp32 ? '_FP32' : '')
      # The short kernel takes the shapes of dbias, which suit it only on CDNA.
      amd = pass == 'short' ? cdna_families : []
      foreach family, shapes : amd_shapes
        amd += shapes.contains('.@0@[@1@]'.format(pass, dim_class)) ? family : []
      endforeach
      variant = pass + '_' + class + (fp32 ? '_fp32' : '')
      ampere = ampere_bounds.get(variant, [256, 1, (class == '128' and pass != 'queries') or class in wide_classes + ['576_general']])
      spills_on_rdna = fp32 and class != 'fallback'
      rematerialize = {
        'rdna4': spills_on_rdna or variant == 'forward_128_quantized',
        'amd': spills_on_rdna,
        'ampere': ampere[2],
      }
      foreach family : cdna_families
        rematerialize += {family: pass == 'short'}
      endforeach
      flags = {}
      foreach family, wanted : rematerialize
        flags += {family: (family == 'ampere' ? [] : attention_amd_flags) + (wanted ? ['-DGPU_REMATERIALIZE'] : [])}
      endforeach
      gpu_modules += {
        'name': '_'.join(pass, type, class),
        'source': 'attention' / built[0],
        'families': ['ampere'] + amd,
        'defines': [
          'PASS=PASS_' + (pass == 'short' ? 'BIAS' : pass.to_upper()),
          'TYPE=TYPE_' + type.to_upper(),
          'DIM_CLASS=' + dim_class,
          'FALLBACK=@0@'.format(class.startswith('fallback').to_int()),
          'FP32=@0@'.format(fp32.to_int()),
          'QUANTIZED=@0@'.format(class.endswith('quantized').to_int()),
        ],
        'threads': {'amd': 512, 'ampere': ampere[0]},
        'resident': {'amd': 2, 'ampere': ampere[1]},
        'flags': flags,
      }
    endforeach
  endforeach
endforeach
