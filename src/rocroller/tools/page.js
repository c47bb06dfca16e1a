// Fills each element that has a data-widget. Data only ever becomes text, never markup.
"use strict";

const tip = document.body.appendChild(document.createElement("div"));
tip.id = "tip";

function showTip(event, text) {
  tip.textContent = text;
  tip.style.display = "block";
  tip.style.left = `${Math.max(0, Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 20))}px`;
  tip.style.top = `${Math.min(event.clientY + 14, innerHeight - tip.offsetHeight)}px`;
}

function newCanvas(parent) {
  const canvas = parent.appendChild(document.createElement("canvas"));
  canvas.addEventListener("mouseleave", () => (tip.style.display = "none"));
  return canvas;
}

function cleared(canvas, width, height) {
  Object.assign(canvas, { width: width * devicePixelRatio, height: height * devicePixelRatio });
  Object.assign(canvas.style, { width: `${width}px`, height: `${height}px` });
  const pen = canvas.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  pen.font = "12px system-ui, sans-serif";
  return pen;
}

function stroke(pen, colour, points) {
  pen.strokeStyle = colour;
  pen.beginPath();
  for (const point of points) pen.lineTo(...point);
  pen.stroke();
}

function label(pen, text, x, y, align = "left", colour = "#586274") {
  Object.assign(pen, { textAlign: align, fillStyle: colour });
  pen.fillText(text, x, y);
  return x + pen.measureText(text).width;
}

function liveness(parent, { lines, files, colours, sections }) {
  const LEFT = 40, TOP = 20, PANEL = 170, PLOT = 130;
  const canvas = newCanvas(parent), bottom = TOP + PANEL * Object.keys(files).length;
  let first = 0, end = lines.length, dragStart = null;
  const width = () => parent.clientWidth - LEFT;
  const x = (at) => LEFT + ((at - first) / (end - first)) * width();
  const lineAt = (event) => {
    const at = first + Math.floor(((event.offsetX - LEFT) / width()) * (end - first));
    return Math.min(Math.max(at, first), end - 1);
  };

  function drawFile(pen, name, series, base) {
    const peak = (values) => values.reduce((a, b) => Math.max(a, b), 0);
    const most = Math.ceil(Math.max(peak(series["highest allocated"]), 1) / 8) * 8;
    const y = (count) => base - (count / most) * PLOT;
    for (const count of [0, most / 2, most]) {
      stroke(pen, "#e4e8ee", [[LEFT, y(count)], [x(end), y(count)]]);
      label(pen, count, LEFT - 6, y(count) + 4, "right");
    }
    let right = label(pen, name, LEFT, y(most) - 8, "left", "#1c2330");
    for (const [key, colour] of Object.entries(colours)) {
      const steps = series[key].slice(first, end)
        .flatMap((count, i) => [[x(first + i), y(count)], [x(first + i + 1), y(count)]]);
      stroke(pen, colour, steps);
      right = label(pen, `━ ${key}, at most ${peak(series[key])}`, right + 18, y(most) - 8, "left", colour);
    }
  }

  function draw(pointed) {
    const pen = cleared(canvas, parent.clientWidth, bottom + 24);
    let free = 0;
    for (const [at, title] of sections.filter(([at]) => first <= at && at < end)) {
      stroke(pen, "#d8dde5", [[x(at), 0], [x(at), bottom]]);
      if (x(at) > free) free = label(pen, title, x(at) + 4, 12);
    }
    Object.entries(files).forEach(([name, series], i) => drawFile(pen, name, series, TOP + PANEL * (i + 1)));
    for (let tick = 0; tick < 8; tick++) {
      const at = first + Math.floor(((end - first) * tick) / 8);
      label(pen, `line ${lines[at][0]}`, x(at), bottom + 16);
    }
    if (pointed === undefined) return;
    const from = Math.min(pointed, dragStart ?? pointed), to = Math.max(pointed, dragStart ?? pointed);
    pen.fillStyle = "#1c233030";
    pen.fillRect(x(from), TOP, Math.max(x(to + 1) - x(from), 2), bottom - TOP);
  }

  canvas.onmousemove = (event) => {
    const at = lineAt(event);
    const counts = Object.entries(files).map(([name, series]) =>
      `${name}: ${Object.keys(colours).reverse().map((key) => `${series[key][at]} ${key}`).join(", ")}`);
    if (!event.buttons) dragStart = null;
    draw(at);
    showTip(event, [lines[at].join(". "), ...counts].join("\n"));
  };
  canvas.onmousedown = (event) => (dragStart = lineAt(event));
  canvas.onmouseup = (event) => {
    const at = lineAt(event), from = dragStart ?? at;
    if (Math.abs(at - from) >= 4) [first, end] = [Math.min(at, from), Math.max(at, from) + 1];
    dragStart = null;
    draw();
  };
  canvas.ondblclick = () => { [first, end] = [0, lines.length]; draw(); };
  addEventListener("resize", () => draw());
  draw();
}

// Which thread loads each element of a tile. A wave has a hue, and its lanes go from dark to light.
function accesses(parent, { threads, elements, lanes, down, across }) {
  const WIDTH = 520, HEIGHT = 300;
  const canvas = newCanvas(parent), pen = cleared(canvas, WIDTH, HEIGHT);
  const height = HEIGHT / threads.length, width = WIDTH / threads[0].length;
  threads.forEach((row, i) => row.forEach((thread, j) => {
    const hue = 210 + Math.floor(thread / lanes) * 137.5, light = 28 + ((thread % lanes) / lanes) * 58;
    pen.fillStyle = `hsl(${hue} 70% ${light}%)`;
    pen.fillRect(j * width, i * height, width + 1, height + 1);
  }));
  canvas.onmousemove = (event) => {
    const i = Math.floor(event.offsetY / height), j = Math.floor(event.offsetX / width);
    const thread = threads[i]?.[j];
    if (thread === undefined) return;
    const owner = `thread ${thread} (wave ${Math.floor(thread / lanes)}, lane ${thread % lanes})`;
    showTip(event, `${down} = ${i}, ${across} = ${j}\n${owner}, its element ${elements[i][j]}`);
  };
}

// A listing opens at the main loop, if the kernel names one.
for (const cell of document.querySelectorAll(".listing .remark")) {
  if (cell.textContent.endsWith("main loop")) cell.closest(".scroll").scrollTop = cell.offsetTop - 40;
}

for (const parent of document.querySelectorAll("[data-widget]")) {
  ({ liveness, accesses })[parent.dataset.widget](parent, JSON.parse(parent.dataset.json));
}
