tine_add_part(cpu SOURCES attention.c ceilings.c coded.c cpu.c delta.c experts.c linear.c routes.c
  rows.c targets.c tokens.c trials.c two_way.c weights.c)

# Compiles routines for one instruction set. Nothing else gets its flags, so that the library starts
# on any processor.
function(tine_add_cpu_target name source)
  tine_add_part(cpu_${name} SOURCES ${source})
  target_compile_definitions(tine_cpu_${name} PRIVATE TN_CPU_ROUTINES=tn_cpu_${name}_routines)
  target_compile_options(tine_cpu_${name} PRIVATE ${ARGN})
endfunction()

tine_add_cpu_target(portable routines.c)
tine_add_cpu_target(portable_coded coded_routines.c)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 -DTN_CPU_AVX512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  tine_add_cpu_target(avx2 routines.c -DTN_CPU_AVX2 ${avx2})
  tine_add_cpu_target(avx512 routines.c ${avx512})
  tine_add_cpu_target(avx512_bf16 routines.c ${avx512} -mavx512bf16)
  tine_add_cpu_target(avx2_coded coded_routines.c -DTN_CPU_AVX2 ${avx2})
  tine_add_cpu_target(avx2_vnni_coded coded_routines.c -DTN_CPU_AVX2 ${avx2} -mavxvnni)
  tine_add_cpu_target(avx512_coded coded_routines.c ${avx512})
  tine_add_cpu_target(avx512_vnni_coded coded_routines.c ${avx512} -mavx512vnni)
endif()
