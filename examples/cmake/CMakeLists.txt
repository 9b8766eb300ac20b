#   cmake -S . -B build -DMODEL=/path/to/model
#   cmake --build build
#   build/run_model /path/to/model
cmake_minimum_required(VERSION 3.16)
project(run_model CXX)

set(MODEL "" CACHE PATH "A folder that docc has exported")
if(NOT EXISTS "${MODEL}/include/docc.hpp")
  message(FATAL_ERROR "Name an exported folder with -DMODEL=/path/to/model")
endif()

# Only the headers are needed to build. The program opens the model's library when it runs.
add_executable(run_model main.cpp)
target_compile_features(run_model PRIVATE cxx_std_17)
target_include_directories(run_model PRIVATE "${MODEL}/include")
target_link_libraries(run_model PRIVATE ${CMAKE_DL_LIBS})
