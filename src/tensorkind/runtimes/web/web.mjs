// Runs models on onnxruntime-web for session.py. The argument is the package's folder.
// A message is the length of a JSON header, the header, and the buffers whose sizes the header lists.

import fs from "node:fs";
import { createRequire } from "node:module";
import path from "node:path";
import { fromTensor, toTensor } from "./web_tensors.mjs";

const REQUESTS = 0;
const LARGEST_TRANSFER = 1 << 30;
console.log = console.info = console.debug = console.error;
// Only the last line reaches the user, and Node would end with its version.
process.on("uncaughtException", (error) => {
  console.error(String(error?.message ?? error).split("\n")[0]);
  process.exit(1);
});

const ort = createRequire(path.join(process.argv[2], "package.json"))("onnxruntime-web");
ort.env.logLevel = "fatal";
const sessions = new Map();

/** From `offset` in a file, or the next bytes of a pipe. Null if it ends too soon. */
function readFrom(descriptor, size, offset = null) {
  const bytes = new Uint8Array(size);
  for (let done = 0; done < size; ) {
    const position = offset === null ? null : offset + done;
    const count = fs.readSync(descriptor, bytes, done, Math.min(size - done, LARGEST_TRANSFER), position);
    if (count === 0) return null;
    done += count;
  }
  return bytes;
}

const read = (size) => readFrom(REQUESTS, size) ?? process.exit(0);

function readWeight({ location, file, offset, size }) {
  const descriptor = fs.openSync(file);
  try {
    return { path: location, data: readFrom(descriptor, size, offset) };
  } finally {
    fs.closeSync(descriptor);
  }
}

// Starting a thread makes standard output non-blocking, so replies go through the stream.
const write = (bytes) => new Promise((resolve) => process.stdout.write(bytes, resolve));

const methods = {
  async load({ key, optimize, threads, weights }, [model]) {
    ort.env.wasm.numThreads = threads;
    const session = await ort.InferenceSession.create(model, {
      executionProviders: ["wasm"],
      graphOptimizationLevel: optimize ? "all" : "disabled",
      logSeverityLevel: 4,
      externalData: weights.map(readWeight),
    });
    // The runtime refuses most types that it cannot return when it loads, but these only after it has run.
    const packed = session.outputMetadata.find(({ type }) => type === "int4" || type === "uint4");
    if (packed) {
      await session.release();
      throw new Error(`unsupported data type: ${packed.type}`);
    }
    sessions.set(key, session);
    const containers = [...session.inputMetadata, ...session.outputMetadata].filter(({ isTensor }) => !isTensor);
    return [{ containers: containers.map(({ name }) => name) }, []];
  },

  async run({ key, inputs, outputs }, buffers) {
    const feeds = Object.fromEntries(inputs.map((input, i) => [input.name, toTensor(ort.Tensor, input, buffers[i])]));
    const results = await sessions.get(key).run(feeds, outputs);
    const encoded = outputs.map((name) => fromTensor(results[name]));
    return [{ outputs: encoded.map(([header]) => header) }, encoded.map(([, bytes]) => bytes)];
  },
};

async function answer({ method, released, ...request }, buffers) {
  try {
    for (const key of released) {
      await sessions.get(key)?.release();
      sessions.delete(key);
    }
    return await methods[method](request, buffers);
  } catch (error) {
    // A C++ exception that escapes from WebAssembly arrives as its address.
    const words = typeof error === "number" ? "an exception in WebAssembly" : String(error?.message ?? error);
    return [{ error: words.replace(/^.*ERROR_MESSAGE: /, "") }, []];
  }
}

for (;;) {
  const request = JSON.parse(new TextDecoder().decode(read(new Uint32Array(read(4).buffer)[0])));
  const [reply, buffers] = await answer(request, request.sizes.map((size) => read(size)));
  const header = new TextEncoder().encode(JSON.stringify({ ...reply, sizes: buffers.map((bytes) => bytes.length) }));
  await Promise.all([new Uint8Array(Uint32Array.of(header.length).buffer), header, ...buffers].map(write));
}
