// Print the objects in an image, with TensorRT and an engine of a file from `detbake export --input frame`.
// The image is a binary PPM without comments, so that no image library is needed.
//
//   g++ -std=c++17 detect.cpp -o detect -I/usr/local/cuda/include -L/usr/local/cuda/lib64 -lnvinfer -lnvinfer_plugin -lcudart
//   ffmpeg -i image.jpg image.ppm
//   ./detect model.engine image.ppm
#include <NvInfer.h>
#include <NvInferPlugin.h>
#include <cuda_runtime_api.h>

#include <cstdint>
#include <cstdlib>
#include <fstream>
#include <iostream>
#include <iterator>
#include <map>
#include <memory>
#include <string>
#include <vector>

struct Logger : nvinfer1::ILogger {
    void log(Severity severity, char const* message) noexcept override {
        if (severity <= Severity::kWARNING) std::cerr << message << '\n';
    }
};

void require(bool holds, char const* problem) {
    if (holds) return;
    std::cerr << problem << '\n';
    std::exit(1);
}

template <typename T>
std::vector<T> download(void const* device, size_t count) {
    std::vector<T> host(count);
    require(cudaMemcpy(host.data(), device, count * sizeof(T), cudaMemcpyDeviceToHost) == cudaSuccess, "the copy failed");
    return host;
}

int main(int argc, char** argv) {
    require(argc == 3, "usage: detect model.engine image.ppm");
    std::ifstream planFile(argv[1], std::ios::binary), imageFile(argv[2], std::ios::binary);
    std::vector<char> plan(std::istreambuf_iterator<char>(planFile), {});
    std::string magic;
    int width = 0, height = 0, levels = 0;
    (imageFile >> magic >> width >> height >> levels).get();
    std::vector<char> rgb(std::istreambuf_iterator<char>(imageFile), {});
    require(magic == "P6" && levels == 255 && rgb.size() == size_t{3} * width * height, "cannot read the PPM");

    Logger logger;
    initLibNvInferPlugins(&logger, "");  // registers EfficientNMS
    std::unique_ptr<nvinfer1::IRuntime> runtime(nvinfer1::createInferRuntime(logger));
    require(runtime != nullptr, "cannot start TensorRT");
    std::unique_ptr<nvinfer1::ICudaEngine> engine(runtime->deserializeCudaEngine(plan.data(), plan.size()));
    require(engine != nullptr, "cannot load the engine");
    std::unique_ptr<nvinfer1::IExecutionContext> context(engine->createExecutionContext());
    require(context != nullptr, "the GPU has too little memory");
    require(context->setInputShape("images", nvinfer1::Dims4(1, height, width, 3)), "the image is outside the profile");

    std::map<std::string, void*> tensors;
    for (int index = 0; index < engine->getNbIOTensors(); ++index) {
        char const* name = engine->getIOTensorName(index);
        nvinfer1::Dims shape = context->getTensorShape(name);
        size_t bytes = engine->getTensorDataType(name) == nvinfer1::DataType::kUINT8 ? 1 : 4;
        for (int axis = 0; axis < shape.nbDims; ++axis) bytes *= shape.d[axis];
        require(cudaMalloc(&tensors[name], bytes) == cudaSuccess, "the GPU has too little memory");
        context->setTensorAddress(name, tensors[name]);
    }

    cudaStream_t stream;
    require(cudaStreamCreate(&stream) == cudaSuccess, "cannot create a stream");
    cudaMemcpyAsync(tensors["images"], rgb.data(), rgb.size(), cudaMemcpyHostToDevice, stream);
    require(context->enqueueV3(stream) && cudaStreamSynchronize(stream) == cudaSuccess, "the engine failed");

    int count = download<int32_t>(tensors["num_dets"], 1)[0];
    auto boxes = download<float>(tensors["det_boxes"], 4 * count);
    auto scores = download<float>(tensors["det_scores"], count);
    auto classes = download<int32_t>(tensors["det_classes"], count);
    for (int row = 0; row < count; ++row) {
        float const* box = &boxes[4 * row];
        std::cout << "{\"class_id\": " << classes[row] << ", \"score\": " << scores[row] << ", \"box\": [" << box[0] << ", "
                  << box[1] << ", " << box[2] << ", " << box[3] << "]}\n";
    }
    for (auto const& tensor : tensors) cudaFree(tensor.second);
    cudaStreamDestroy(stream);
}
