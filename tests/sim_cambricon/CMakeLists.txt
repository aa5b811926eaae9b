# Neuware's three libraries, once for each CNToolkit generation. Both are linked from the same
# objects; a generation hides the functions that it lacks.
foreach(library cnrt cncl cnnl)
  add_library(sim_${library} OBJECT ${library}.cpp)
  target_link_libraries(sim_${library} PUBLIC sim_engine)
endforeach()
add_custom_target(sim_cambricon)

function(add_neuware toolkit config cnrt_version cnnl_version lacking)
  set(root ${PROJECT_BINARY_DIR}/sim/neuware${toolkit})
  set(cncl_version 1)
  file(CONFIGURE OUTPUT toolkit${toolkit}.map CONTENT "{ local: ${lacking}; };\n")
  foreach(library cnrt cncl cnnl)
    set(target sim_${library}${toolkit})
    add_library(${target} SHARED)
    target_link_libraries(${target} PRIVATE sim_${library})
    target_link_options(${target} PRIVATE
      LINKER:--version-script=${CMAKE_CURRENT_BINARY_DIR}/toolkit${toolkit}.map)
    set_target_properties(${target} PROPERTIES OUTPUT_NAME ${library}
      SOVERSION ${${library}_version} LIBRARY_OUTPUT_DIRECTORY ${root}/lib64)
    if(library STREQUAL cnrt)
      file(CONFIGURE OUTPUT toolkit${toolkit}.cpp
           CONTENT "namespace neuware { int toolkit() { return ${toolkit}; } }\n")
      target_sources(${target} PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/toolkit${toolkit}.cpp)
    else()
      target_link_libraries(${target} PRIVATE sim_cnrt${toolkit})
    endif()
    add_dependencies(sim_cambricon ${target})
  endforeach()
  file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/configs/${config}.yaml CONTENT [[
# The Cambricon plugin on the simulator of CNToolkit ${toolkit}.
plugin: cambricon
plugins:
  cambricon:
    options: {sdk_path: ../sim/neuware${toolkit}}
]])
endfunction()

add_neuware(3 cambricon-toolkit3-sim 6 1 "cnrtMemcpyAsync_V3;cnnlCreateMatMulDescriptor;\
cnnlDestroyMatMulDescriptor;cnnlCreateMatMulAlgo;cnnlDestroyMatMulAlgo")
add_neuware(4 cambricon-sim 7 2
  "cnnlMatMulDescCreate;cnnlMatMulDescDestroy;cnnlMatMulAlgoCreate;cnnlMatMulAlgoDestroy")

# The older generation, on a chip and libraries that can do the least.
add_test(NAME conformance_cambricon-toolkit3-sim COMMAND anynpu-conformance
         ${PROJECT_BINARY_DIR}/configs/cambricon-toolkit3-sim.yaml --ranks 2)
set_tests_properties(conformance_cambricon-toolkit3-sim PROPERTIES TIMEOUT 600
  ENVIRONMENT "ANYNPU_SIM_CHIP=MLU370;ANYNPU_SIM_DROP_NAN=1;ANYNPU_SIM_SILENT_PEER_LOSS=1")
