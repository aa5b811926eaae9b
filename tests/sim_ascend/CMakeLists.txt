# Two simulated CANN installations, build/sim/cann8 and build/sim/cann9, and a config for each.
set(root ${PROJECT_BINARY_DIR}/sim)

function(add_cann_library target file folder)
  add_library(${target} SHARED ${ARGN})
  set_target_properties(${target} PROPERTIES OUTPUT_NAME ${file}
                                             LIBRARY_OUTPUT_DIRECTORY ${root}/${folder})
  target_link_libraries(${target} PRIVATE sim_engine)
  if(NOT target STREQUAL cann_state)
    target_link_libraries(${target} PRIVATE cann_state)
  endif()
  add_dependencies(sim_ascend ${target})
endfunction()

add_custom_target(sim_ascend)
add_dependencies(sim_ascend anynpu_ascend)
add_cann_library(cann_state cann_state . sdk/state.cpp)

foreach(part runtime dump hcomm hccl nnopbase math matmul norm fused)
  add_library(cann_${part} OBJECT sdk/${part}.cpp)
  target_link_libraries(cann_${part} PRIVATE sim_engine)
  set(${part} $<TARGET_OBJECTS:cann_${part}>)
endforeach()

add_cann_library(cann8_ascendcl ascendcl cann8/lib64 ${runtime} ${dump})
add_cann_library(cann8_hccl hccl cann8/lib64 ${hcomm} ${hccl})
add_cann_library(cann8_nnopbase nnopbase cann8/lib64 ${nnopbase})
add_cann_library(cann8_opapi opapi cann8/lib64 ${math} ${matmul} ${norm} ${fused})
target_link_libraries(cann8_opapi PRIVATE cann8_nnopbase)

add_cann_library(cann9_acl_rt acl_rt cann9/lib64 ${runtime} sdk/runtime_9.cpp)
add_cann_library(cann9_dump ascend_dump cann9/lib64 ${dump})
add_cann_library(cann9_hcomm hcomm cann9/lib64 ${hcomm})
add_cann_library(cann9_hccl hccl cann9/lib64 ${hccl})
target_link_options(cann9_hccl PRIVATE LINKER:--no-as-needed)
target_link_libraries(cann9_hccl PRIVATE cann9_hcomm)
add_cann_library(cann9_nnopbase nnopbase cann9/lib64 ${nnopbase})
add_cann_library(cann9_math opapi_math cann9/lib64 ${math})
add_cann_library(cann9_nn opapi_nn cann9/lib64 ${matmul} ${norm} sdk/mx.cpp)
add_cann_library(cann9_transformer opapi_transformer cann9/lib64 ${fused})
foreach(target cann9_math cann9_nn cann9_transformer)
  target_link_libraries(${target} PRIVATE cann9_nnopbase)
endforeach()

# GE, and the plugin's library for it. Only the CANN 9 config names them.
add_cann_library(cann9_ge ge_runner cann9/lib64 sdk/ge.cpp)
target_include_directories(cann9_ge PUBLIC include)
anynpu_add_ge_library(anynpu_ge_simulated)
target_link_libraries(anynpu_ge_simulated PRIVATE cann9_ge)
set_property(TARGET anynpu_ge_simulated PROPERTY LIBRARY_OUTPUT_DIRECTORY ${root})
add_dependencies(sim_ascend anynpu_ge_simulated)

file(WRITE ${PROJECT_BINARY_DIR}/configs/ascend-sim.yaml [[
# The ascend plugin on a simulated CANN 9. ANYNPU_SIM_CHIP is 910, A2 (the default), A3 or 950.
plugin: ascend
plugins:
  ascend:
    options: {sdk_path: ../sim/cann9, ge_library: ../sim/libanynpu_ge.so}
]])
file(WRITE ${PROJECT_BINARY_DIR}/configs/ascend-sim-cann8.yaml [[
# The ascend plugin on a simulated CANN 8, without GE.
plugin: ascend
plugins:
  ascend:
    options: {sdk_path: ../sim/cann8}
]])

# A process has one chip, so the program runs once for each.
anynpu_add_test(ascend_test comm_test.cpp injection_test.cpp tracker_test.cpp)
target_link_libraries(ascend_test PRIVATE sim_engine)
add_dependencies(ascend_test sim_ascend)
set(configs ${PROJECT_BINARY_DIR}/configs)
set_property(TEST ascend_test PROPERTY ENVIRONMENT ANYNPU_CONFIG=${configs}/ascend-sim.yaml)
anynpu_sanitize_test(ascend_test)

function(add_chip_test chip config)
  add_test(NAME ascend_test_${chip} COMMAND ascend_test)
  set_tests_properties(ascend_test_${chip} PROPERTIES TIMEOUT 600
    ENVIRONMENT "ANYNPU_CONFIG=${configs}/${config}.yaml;ANYNPU_SIM_CHIP=${chip}")
endfunction()
add_chip_test(910 ascend-sim-cann8)
add_chip_test(950 ascend-sim)
