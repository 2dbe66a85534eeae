cmake_minimum_required(VERSION 3.22)
project(Preserve LANGUAGES CXX)

find_package(Gesso 1.1 REQUIRED)
gesso_add_plugin(preserve SOURCES preserve.cpp)
