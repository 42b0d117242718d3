// ort.Tensor to and from little-endian bytes. This file needs nothing of Node, so a browser can load it too.

/** `arrayName` names the typed array. Where Float16Array is missing, float16 travels as bits in a Uint16Array. */
export function toTensor(Tensor, { type, dims, arrayName, strings }, bytes) {
  if (type === "string") return new Tensor(type, strings, dims);
  const TypedArray = globalThis[arrayName] ?? Uint16Array;
  const length = bytes.byteLength / TypedArray.BYTES_PER_ELEMENT;
  return new Tensor(type, new TypedArray(bytes.buffer, bytes.byteOffset, length), dims);
}

export function fromTensor({ type, dims, data }) {
  if (type === "string") return [{ type, dims, strings: data }, new Uint8Array(0)];
  return [{ type, dims }, new Uint8Array(data.buffer, data.byteOffset, data.byteLength)];
}
