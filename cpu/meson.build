# Each SIMD level is the same sources with other flags. Only tests link 'wide': see simd/kernels.h.
simd_levels = {
  'portable': ['-DDSP_LANES=4'],
  'wide': ['-DDSP_LANES=16', '-Wno-psabi'],
}
if host_machine.cpu_family() == 'x86_64'
  simd_levels += {
    'avx2': ['-DDSP_LANES=8', '-mavx2', '-mfma', '-mf16c'],
    'avx512': ['-DDSP_LANES=16', '-mavx512f', '-mfma', '-mf16c'],
  }
endif

simd_libraries = []
foreach level, flags : simd_levels
  if get_option('b_sanitize') != 'none' and flags.contains('-DDSP_LANES=16')
    # GCC 12 loads a vector of this width after its scope has ended.
    flags += '-fno-sanitize-address-use-after-scope'
  endif
  simd_library = static_library(
    'simd-' + level,
    'simd/attention.c',
    'simd/convert.c',
    'simd/level.c',
    'simd/rows.c',
    'simd/step.c',
    c_args: flags + [
      '-DDSP_LEVEL=' + level,
      '-DDSP_LEVEL_NAME="@0@"'.format(level),
      '-ffp-contract=off',
      '-fno-math-errno',
    ],
    include_directories: root,
    # At -O3, GCC 12's AddressSanitizer takes live vectors for dead ones.
    override_options: get_option('b_sanitize') == 'none' ? ['optimization=3'] : [],
    build_by_default: false,
  )
  if level == 'wide'
    cpu_wide = declare_dependency(link_with: simd_library, dependencies: common)
  else
    simd_libraries += simd_library
  endif
endforeach

# cpu/convert.h and cpu/quantize.h alone.
cpu_convert = declare_dependency(
  link_with: static_library(
    'convert',
    'convert.c',
    'quantize.c',
    include_directories: root,
    link_with: simd_libraries,
  ),
  include_directories: root,
)

cpu = declare_dependency(
  link_with: static_library(
    'cpu',
    'blas.c',
    'choose.c',
    'cpu.c',
    'layers.c',
    'pool.c',
    link_with: simd_libraries,
    # Only OpenBLAS's header: blas.c loads the library itself.
    dependencies: [common, openblas.partial_dependency(compile_args: true)],
  ),
  dependencies: [common, cpu_convert],
)
