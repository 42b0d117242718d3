// An external LiteRT delegate for tests. It runs float32 ADD and MUL of equal shapes, and the custom operator Twice.
// Options: takes=ADD,MUL,Twice lists what it claims; wrong=MUL makes that operator's results 25% too large;
// largest=N makes it a delegate that needs fixed shapes, and that leaves results of more than N values alone.
// LiteRT's wheel ships no headers, so the structures below spell out just the members that are used.

#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <map>
#include <string>
#include <vector>

namespace {

struct List {
  int size;
  int items[];
};
struct Tensor {
  int type;
  float* values;
  List* shape;
  char quantization_and_allocation[16];
  size_t bytes;
  char rest[64];
};
struct Node {
  List *inputs, *outputs, *intermediates, *temporaries;
  void *state, *parameters;
};
struct Context;
struct Kernel {
  void* (*init)(Context*, const char*, size_t);
  void (*free)(Context*, void*);
  int (*prepare)(Context*, Node*);
  int (*invoke)(Context*, Node*);
  void* profiling;
  int32_t code;
  const char* custom_name;
  int version;
  void* rest[8];
};
struct Delegate {
  void* data;
  int (*prepare)(Context*, Delegate*);
  void* buffer_callbacks[3];
  int64_t flags;
  void* rest[4];
  std::string takes, wrong, largest;
};
struct Context {
  size_t tensor_count;
  int (*execution_plan)(Context*, List**);
  Tensor* tensors;
  void* implementation;
  int (*resize)(Context*, Tensor*, List*);
  void *report_error, *add_tensors;
  int (*node)(Context*, int, Node**, Kernel**);
  int (*replace)(Context*, Kernel, const List*, Delegate*);
};
struct Partition {
  Delegate* delegate;
  List *nodes, *inputs, *outputs;
};
struct Step {
  std::string kind;
  int left, right, result;
  float error;
};

constexpr int kAdd = 0, kMul = 18, kCustom = 32, kFloat32 = 1;

std::string KindOf(const Kernel* kernel) {
  if (kernel->code == kCustom) return kernel->custom_name;
  return kernel->code == kAdd ? "ADD" : kernel->code == kMul ? "MUL" : "other";
}

List* NewList(const int* items, int size) {
  auto* list = static_cast<List*>(std::malloc(sizeof(int) * (size + 1)));
  list->size = size;
  std::copy(items, items + size, list->items);
  return list;
}

void* Init(Context* context, const char* buffer, size_t) {
  const auto* partition = reinterpret_cast<const Partition*>(buffer);
  auto* steps = new std::vector<Step>;
  for (int i = 0; i < partition->nodes->size; ++i) {
    Node* node;
    Kernel* kernel;
    context->node(context, partition->nodes->items[i], &node, &kernel);
    const List* operands = node->inputs;
    steps->push_back({KindOf(kernel), operands->items[0], operands->items[operands->size - 1], node->outputs->items[0],
                      KindOf(kernel) == partition->delegate->wrong ? 1.25f : 1.0f});
  }
  return steps;
}

void Free(Context*, void* steps) { delete static_cast<std::vector<Step>*>(steps); }

int Prepare(Context* context, Node* node) {
  for (const Step& step : *static_cast<std::vector<Step>*>(node->state)) {
    const List* shape = context->tensors[step.left].shape;
    if (int status = context->resize(context, &context->tensors[step.result], NewList(shape->items, shape->size)))
      return status;
  }
  return 0;
}

int Invoke(Context* context, Node* node) {
  // Tensors inside a partition have no memory of their own.
  std::map<int, std::vector<float>> values;
  for (int i = 0; i < node->inputs->size; ++i) {
    const Tensor& input = context->tensors[node->inputs->items[i]];
    values[node->inputs->items[i]].assign(input.values, input.values + input.bytes / sizeof(float));
  }
  for (const Step& step : *static_cast<std::vector<Step>*>(node->state)) {
    const std::vector<float>&left = values[step.left], &right = values[step.right];
    for (size_t i = 0; i < left.size(); ++i) {
      const float other = right[i % right.size()];
      values[step.result].push_back(step.error * (step.kind == "MUL" ? left[i] * other : left[i] + other));
    }
  }
  for (int i = 0; i < node->outputs->size; ++i) {
    const std::vector<float>& result = values[node->outputs->items[i]];
    std::copy(result.begin(), result.end(), context->tensors[node->outputs->items[i]].values);
  }
  return 0;
}

int Claim(Context* context, Delegate* delegate) {
  List* plan;
  context->execution_plan(context, &plan);
  std::vector<int> claimed;
  for (int i = 0; i < plan->size; ++i) {
    Node* node;
    Kernel* kernel;
    context->node(context, plan->items[i], &node, &kernel);
    const bool is_listed = ("," + delegate->takes + ",").find("," + KindOf(kernel) + ",") != std::string::npos;
    if (node->outputs->size == 0) continue;
    const Tensor& result = context->tensors[node->outputs->items[0]];
    const bool fits = delegate->largest.empty() || result.bytes <= std::stoul(delegate->largest) * sizeof(float);
    if (is_listed && fits && result.type == kFloat32) claimed.push_back(plan->items[i]);
  }
  Kernel kernel{Init, Free, Prepare, Invoke};
  kernel.custom_name = "TestDelegate";
  List* nodes = NewList(claimed.data(), claimed.size());
  const int status = context->replace(context, kernel, nodes, delegate);
  std::free(nodes);
  return status;
}

}  // namespace

extern "C" void* tflite_plugin_create_delegate(char** keys, char** values, size_t count, void (*report)(const char*)) {
  auto* delegate = new Delegate{nullptr, Claim};
  delegate->takes = "ADD,MUL";
  for (size_t i = 0; i < count; ++i) {
    const std::string key = keys[i];
    if (key != "takes" && key != "wrong" && key != "largest") {
      report(("Unknown option " + key).c_str());
      delete delegate;
      return nullptr;
    }
    (key == "takes" ? delegate->takes : key == "wrong" ? delegate->wrong : delegate->largest) = values[i];
  }
  delegate->flags = delegate->largest.empty();  // 1 allows dynamic tensors
  return delegate;
}

extern "C" void tflite_plugin_destroy_delegate(void* delegate) { delete static_cast<Delegate*>(delegate); }
