# A kernel body, src/kernels/*.simd.c, is compiled once as portable C with the rest of the library, and once more here
# for each instruction set of the target. src/kernels/isa.h picks among them at run time.
file(GLOB kernel_bodies CONFIGURE_DEPENDS src/kernels/*.simd.c)

function(add_instruction_set name)
  string(TOUPPER ${name} macro)
  add_library(kernels_${name} OBJECT ${kernel_bodies})
  target_include_directories(kernels_${name} PRIVATE include src ${xxhash_include})
  target_compile_definitions(kernels_${name} PRIVATE OST_BUILD_${macro})
  target_compile_options(kernels_${name} PRIVATE ${ARGN})
  foreach(library optstate_static optstate_shared)
    cmake_language(EVAL CODE "cmake_language(DEFER CALL target_sources ${library} PRIVATE
                                             $<TARGET_OBJECTS:kernels_${name}>)")
  endforeach()
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  add_instruction_set(avx2 -mavx2 -mfma -mf16c)
  add_instruction_set(avx512 -mavx512f -mavx512bw -mavx512vl -mavx512dq -mfma -mf16c)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  add_instruction_set(neon)
endif()

# This machine's side of the comparison in scripts/test-neon.
if(OPTSTATE_TESTS)
  add_executable(kernel_digest tests/neon/digest.c)
  target_link_libraries(kernel_digest PRIVATE test_support)
  set_target_properties(kernel_digest PROPERTIES RUNTIME_OUTPUT_DIRECTORY tests)
endif()
