cmake_minimum_required(VERSION 3.16)
project(zmlc_examples C CXX)
find_package(zmlc 0.1 REQUIRED)

add_executable(call call.c)
target_link_libraries(call zmlc::zmlc)

add_executable(chat chat.cpp)
target_compile_features(chat PRIVATE cxx_std_17)
target_link_libraries(chat zmlc::static)
