# Gives anynpu::abi, for plugins, and anynpu::core, for programs.
include(CMakeFindDependencyMacro)
find_dependency(Threads)
include(${CMAKE_CURRENT_LIST_DIR}/anynpuTargets.cmake)
