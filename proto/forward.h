#pragma once

// For headers that only pass messages by reference, and so need no generated code.
namespace tlcoord::v1 {

class Architecture;
class Communication;
class Compression;
class Data;
class DynamicBatching;
class ExportOptions;
class Hardware;
class Job;
class Lora;
class MemoryOptions;
class ModelSource;
class Optimizer;
class Parallel;
class Plan;
class Train;

enum DataFormat : int;

}  // namespace tlcoord::v1
