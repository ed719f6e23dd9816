cmake_minimum_required(VERSION 3.18)
project(stream LANGUAGES CXX)

find_package(fastlstm REQUIRED)
add_executable(stream stream.cpp)
target_link_libraries(stream PRIVATE fastlstm::fastlstm)
