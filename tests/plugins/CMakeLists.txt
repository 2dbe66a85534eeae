set(CMAKE_LIBRARY_OUTPUT_DIRECTORY "${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/test-plugins")

gesso_add_plugin(faulty SOURCES faulty.cpp)

function(add_witness name)
  gesso_add_plugin(${name} NO_TORCH SOURCES witness.cpp)
  target_compile_definitions(${name} PRIVATE ${ARGN})
endfunction()
add_witness(witness)
add_witness(witness_next_major GESSO_SDK_VERSION="2.0")
add_witness(witness_next_minor GESSO_SDK_VERSION="1.99")
add_witness(witness_other_torch GESSO_LIBTORCH_VERSION="2.10.0")
add_witness(witness_other_cuda GESSO_CUDA_MAJOR="11")

# It sees the stored headers alone, and so its binary is one that SDK 1.0 would have made.
set(stored "${PROJECT_SOURCE_DIR}/tests/stored/sdk-1.0")
configure_file("${PROJECT_SOURCE_DIR}/sdk/core/version.h.in" version/gesso/version.h @ONLY)
add_library(toy MODULE "${stored}/toy.cpp")
target_include_directories(toy PRIVATE "${stored}/include" "${CMAKE_CURRENT_BINARY_DIR}/version")
target_compile_definitions(toy PRIVATE GESSO_SDK_VERSION="1.0")
target_link_libraries(toy PRIVATE $<LINK_ONLY:Gesso::core>)
target_link_options(toy PRIVATE LINKER:--no-undefined)
set_target_properties(toy PROPERTIES PREFIX "")
gesso_use_torch(toy)

# This builds on the stored plugin's source, with today's headers.
gesso_add_plugin(sloppy SOURCES sloppy.cpp)
target_include_directories(sloppy PRIVATE "${stored}")

# test_install.py builds the examples against an install. They are declared here for clang-tidy.
file(GLOB examples CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/examples/*/*.cpp")
gesso_add_plugin(examples SOURCES ${examples})
set_target_properties(examples PROPERTIES EXCLUDE_FROM_ALL ON)
