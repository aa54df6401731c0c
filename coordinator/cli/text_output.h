#pragma once

#include <cstdio>
#include <string>
#include <vector>

#include "proto/control.proto.h"

namespace tlcoord {

// What people read. Unlike the JSON, it may change between releases.
std::string to_text(const v1::JobStatus& status);
std::string to_text(const std::vector<v1::JobStatus>& jobs);
std::string to_text(const v1::NodeList& nodes);
std::string to_text(const v1::Failure& failure);
std::string to_text(const v1::Stall& stall);
std::string to_text(const v1::StackReport& report);

// A Unix time in the local time zone, such as "2026-03-01 14:05:09". "-" for 0.
std::string time_text(int64_t unix_ms);

// Writes and flushes, with control characters made harmless. A closed pipe is no error.
void show(std::FILE* stream, std::string_view text);
// As show, on standard output, for what a script may be saving: a failed write is an error.
void show_result(std::string_view text);
void show_notice(std::string_view notice);

}  // namespace tlcoord
