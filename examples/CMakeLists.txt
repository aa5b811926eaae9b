add_executable(init_all init_all.cpp)
target_link_libraries(init_all PRIVATE anynpu::core)
