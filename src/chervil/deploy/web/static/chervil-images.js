// For the demo page: images as tensors, and tensors as images.

import { elementType, sizeOf } from "./chervil-tensors.js";

const MAX_SIDE_LENGTH = 512; // where the model leaves the size free
const SIDE_STEP = 32; // most networks halve an image five times

/** A channel goes from 0 to 1, less its mean, divided by its standard deviation. */
export const SCALES = {
  unit: { label: "0 to 1", mean: [0], std: [1] },
  imagenet: { label: "ImageNet", mean: [0.485, 0.456, 0.406, 0], std: [0.229, 0.224, 0.225, 1] },
  signed: { label: "−1 to 1", mean: [0.5], std: [0.5] },
  bytes: { label: "0 to 255", mean: [0], std: [1 / 255] },
};

/** The axes of a result that could be one image, or undefined. */
export function imageAxes(shape) {
  const [first, middle, last] = [-3, -2, -1].map((axis) => shape.length + axis);
  const layouts = [
    { channel: first, row: middle, column: last },
    { channel: last, row: first, column: middle },
  ].filter(({ row, column }) => shape[row] > 4 && shape[column] > 4 && sizeOf(shape.slice(0, -3)) === 1);
  return layouts.find((x) => shape[x.channel] === 3) ?? layouts.find((x) => [1, 4].includes(shape[x.channel]));
}

/** For each element of a tensor, its channel and the place of its pixel's red in an ImageData. */
function eachElement(shape, axes, visit) {
  const along = (axis) => {
    const stride = sizeOf(shape.slice(axis + 1));
    return (position) => Math.floor(position / stride) % shape[axis];
  };
  const [channel, row, column] = [axes.channel, axes.row, axes.column].map(along);
  for (let n = 0, count = sizeOf(shape); n < count; n++)
    visit(n, channel(n), 4 * (row(n) * shape[axes.column] + column(n)));
}

function canvasOf(shape, axes) {
  return Object.assign(document.createElement("canvas"), { width: shape[axes.column], height: shape[axes.row] });
}

export function tensorOf(image, info, axes, { mean, std }) {
  const shrink = Math.min(1, MAX_SIDE_LENGTH / Math.max(image.naturalWidth, image.naturalHeight));
  const side = (size) => Math.max(1, Math.round((size * shrink) / SIDE_STEP)) * SIDE_STEP;
  const free = { [axes.channel]: 3, [axes.row]: side(image.naturalHeight), [axes.column]: side(image.naturalWidth) };
  const shape = info.shape.map((size, axis) => (typeof size === "number" ? size : (free[axis] ?? 1)));
  const canvas = canvasOf(shape, axes);
  const context = Object.assign(canvas.getContext("2d"), { fillStyle: "white", imageSmoothingQuality: "high" });
  if (shape[axes.channel] < 4) context.fillRect(0, 0, canvas.width, canvas.height);
  context.drawImage(image, 0, 0, canvas.width, canvas.height);
  const pixels = context.getImageData(0, 0, canvas.width, canvas.height).data;

  const type = elementType(info.dtype);
  const data = type.width ? [] : new type.Array(sizeOf(shape));
  const luma = (red) => 0.299 * pixels[red] + 0.587 * pixels[red + 1] + 0.114 * pixels[red + 2];
  const zeroPoint = info.dtype === "int8" ? 128 : 0;
  const scaled = (value, channel) => (value / 255 - mean[channel % mean.length]) / std[channel % std.length];
  eachElement(shape, axes, (position, channel, red) => {
    const value = shape[axes.channel] === 1 ? luma(red) : pixels[red + channel];
    data[position] = type.width ? Math.round(value) - zeroPoint : scaled(value, channel);
  });
  return { data, shape };
}

/** Black is the minimum of the values, and white the maximum. */
export function imageOf(values, shape, [min, max]) {
  const axes = imageAxes(shape);
  const canvas = canvasOf(shape, axes);
  const image = new ImageData(canvas.width, canvas.height);
  image.data.fill(255);
  eachElement(shape, axes, (position, channel, red) => {
    const level = (255 * (values[position] - min)) / (max - min);
    image.data.fill(level, red + channel, shape[axes.channel] === 1 ? red + 3 : red + channel + 1);
  });
  canvas.getContext("2d").putImageData(image, 0, 0);
  return canvas;
}
