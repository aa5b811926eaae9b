foreach(config ${PROJECT_SOURCE_DIR}/configs/cpu.yaml
               ${PROJECT_BINARY_DIR}/configs/ascend-sim.yaml
               ${PROJECT_BINARY_DIR}/configs/cambricon-sim.yaml)
  cmake_path(GET config STEM name)
  add_test(NAME init_all_${name} COMMAND init_all ${config})
  set_tests_properties(init_all_${name} PROPERTIES TIMEOUT 600)
endforeach()

# The simulators run as CHIP, and the cases must take the routes in routes/PLUGIN.txt.
function(add_conformance_test name config plugin chip sdk ranks)
  add_test(NAME conformance_${name} COMMAND anynpu-conformance ${config} --ranks ${ranks}
           --routes ${CMAKE_CURRENT_SOURCE_DIR}/routes/${plugin}.txt --variant ${chip}/${sdk})
  set_tests_properties(conformance_${name} PROPERTIES TIMEOUT 600
                       ENVIRONMENT "ANYNPU_SIM_CHIP=${chip};${ARGN}")
endfunction()

add_conformance_test(cpu ${PROJECT_SOURCE_DIR}/configs/cpu.yaml cpu any none 3)

set(cann8 ${PROJECT_BINARY_DIR}/configs/ascend-sim-cann8.yaml)
set(cann9 ${PROJECT_BINARY_DIR}/configs/ascend-sim.yaml)
add_conformance_test(ascend-sim ${cann9} ascend A2 cann9 3)
add_conformance_test(ascend-sim-cann8_910 ${cann8} ascend 910 cann8 2 ANYNPU_SIM_DROP_NAN=1)
add_conformance_test(ascend-sim-cann8_A2 ${cann8} ascend A2 cann8 2 ANYNPU_SIM_DROP_NAN=1)
add_conformance_test(ascend-sim_A3 ${cann9} ascend A3 cann9 2 ANYNPU_SIM_DROP_NAN=1)
add_conformance_test(ascend-sim_950 ${cann9} ascend 950 cann9 2 ANYNPU_SIM_DROP_NAN=1)

set(toolkit3 ${PROJECT_BINARY_DIR}/configs/cambricon-toolkit3-sim.yaml)
set(toolkit4 ${PROJECT_BINARY_DIR}/configs/cambricon-sim.yaml)
add_conformance_test(cambricon-sim ${toolkit4} cambricon MLU590 toolkit4 3)
# The older generation, on a chip and libraries that can do the least.
add_conformance_test(cambricon-toolkit3-sim ${toolkit3} cambricon MLU370 toolkit3 2
                     ANYNPU_SIM_DROP_NAN=1 ANYNPU_SIM_SILENT_PEER_LOSS=1)
