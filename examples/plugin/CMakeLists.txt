# A project of its own: it needs only an installed anynpu. See docs/writing-a-plugin.md.
cmake_minimum_required(VERSION 3.26)
project(anynpu_example LANGUAGES C)

find_package(anynpu CONFIG REQUIRED)

add_library(anynpu_example MODULE example.c)
target_link_libraries(anynpu_example PRIVATE anynpu::abi)
set_target_properties(anynpu_example PROPERTIES C_STANDARD 11 C_VISIBILITY_PRESET hidden)
configure_file(example.yaml . COPYONLY)
