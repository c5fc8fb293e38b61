// The report's views. Users' text reaches the page through text nodes only, and never goes to Bokeh,
// which would read some of it as mathematics.
"use strict";

const payload = JSON.parse(document.getElementById("payload").textContent);
const $ = (id) => document.getElementById(id);
const { Category10, Category20, Category20b, Category20c, Viridis } = Bokeh.Palettes;
const css = (colour) => `#${(colour >>> 8).toString(16).padStart(6, "0")}`;
const FEW = Category10.Category10_10.map(css);
// Neighbours in these palettes are shades of one hue, so the strong shades go first.
const byShade = (colours, shades) => colours.map((colour, i) => [i % shades, colour]).sort((a, b) => a[0] - b[0]).map(([, colour]) => css(colour));
const MANY = [...byShade(Category20.Category20_20, 2), ...byShade(Category20b.Category20b_20, 4), ...byShade(Category20c.Category20c_20, 4)];
const RAMP = Viridis.Viridis256.map(css);
const GREY = "#c4c9cf";
const HOVER_PIXELS = 12;
const HOVER_FEATURES = 6;
const LISTED_ROWS = 30;

const state = { names: [], views: [], described: [], colour: null, trend: null, selected: [] };

// Unpacking

async function inflate(text) {
  const letters = atob(text);
  const bytes = new Uint8Array(letters.length);
  for (let i = 0; i < bytes.length; i++) bytes[i] = letters.charCodeAt(i);
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate")));
}

async function unpack(column) {
  if (column.values) return column.values;
  const planes = new Uint8Array(await (await inflate(column.data)).arrayBuffer());
  const bits = new Uint32Array(planes.length / column.width);
  for (let plane = 0; plane < column.width; plane++) {
    for (let i = 0; i < bits.length; i++) bits[i] |= planes[plane * bits.length + i] << (24 - 8 * plane);
  }
  if (column.classes) column.levels = await (await inflate(column.classes)).json();
  column.values = new Float64Array(new Float32Array(bits.buffer)).map((value) => value + column.offset);
  return column.values;
}

const find = (group, name) => payload.columns.find((column) => column.group === group && column.name === name);

function rowsWhere(test) {
  const rows = [];
  for (let row = 0; row < payload.rows; row++) if (test(row)) rows.push(row);
  return rows;
}

// Text

function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

function swatch(background, className = "swatch") {
  const node = element("span", { className });
  node.style.background = background;
  return node;
}

function spelled(column, value) {
  if (Number.isNaN(value)) return "";
  if (column.levels) return column.levels[value];
  const digits = column.group === "Results" ? 3 : { 2: 2, 3: 4, 4: 7 }[column.width];
  return String(+(+(value - column.offset).toPrecision(digits) + column.offset).toPrecision(7));
}

const shownColumns = () => [...new Set([state.colour, ...state.described, state.trend])].filter(Boolean);

function showTooltip(row, box, event) {
  const tooltip = $("tooltip");
  tooltip.hidden = row < 0;
  if (row < 0) return;
  const lines = shownColumns().map((column) => element("div", {}, `${column.name}: ${spelled(column, column.values[row])}`));
  tooltip.replaceChildren(element("b", {}, state.names[row]), ...lines);
  const place = (at, size, room) => `${Math.max(0, at + 14 + size < room ? at + 14 : at - 14 - size)}px`;
  tooltip.style.left = place(box.left + event.sx, tooltip.offsetWidth, innerWidth);
  tooltip.style.top = place(box.top + event.sy, tooltip.offsetHeight, innerHeight);
}

// Selecting

function select(rows) {
  state.selected = rows;
  $("clear").hidden = !rows.length;
  state.views.forEach(drawSelection);
  listSelection();
}

function listSelection() {
  const rows = state.selected;
  if (!rows.length) return $("selection").replaceChildren();
  const columns = shownColumns();
  const head = element("tr", {}, ...["", ...columns.map((column) => column.name)].map((name) => element("th", {}, name)));
  const body = rows.slice(0, LISTED_ROWS).map((row) =>
    element("tr", {}, element("th", { scope: "row" }, state.names[row]), ...columns.map((column) => element("td", {}, spelled(column, column.values[row])))));
  const caption = `${rows.length.toLocaleString("en")} selected${rows.length > LISTED_ROWS ? `; here are ${LISTED_ROWS} of them` : ""}.`;
  $("selection").replaceChildren(element("p", {}, caption), element("div", { className: "scroll", tabIndex: 0 }, element("table", {}, head, ...body)));
}

function nearest(view, event) {
  const { x_range: xs, y_range: ys, inner_width: width, inner_height: height } = view.plot;
  const [xScale, yScale] = [width / (xs.end - xs.start), height / (ys.end - ys.start)];
  let [best, least] = [-1, HOVER_PIXELS ** 2];
  const consider = (row) => {
    const squared = ((view.x[row] - event.x) * xScale) ** 2 + ((view.y[row] - event.y) * yScale) ** 2;
    if (squared < least) [best, least] = [row, squared];
  };
  // The selected dots lie on top, so they answer first.
  state.selected.forEach(consider);
  if (best < 0) for (let row = 0; row < payload.drawn; row++) consider(row);
  return best;
}

function inside(shape, x, y) {
  if (shape.type === "rect") return (x - shape.x0) * (x - shape.x1) <= 0 && (y - shape.y0) * (y - shape.y1) <= 0;
  let odd = false;
  for (let i = 0, j = shape.x.length - 1; i < shape.x.length; j = i++) {
    const [x0, y0, x1, y1] = [shape.x[i], shape.y[i], shape.x[j], shape.y[j]];
    if (y0 > y !== y1 > y && x < x0 + ((x1 - x0) * (y - y0)) / (y1 - y0)) odd = !odd;
  }
  return odd;
}

function search() {
  const words = $("search").value.trim().toLowerCase();
  state.lowered ??= state.names.map((name) => name.toLowerCase());
  const exact = rowsWhere((row) => words && state.lowered[row] === words);
  const rows = exact.length || !words ? exact : rowsWhere((row) => state.lowered[row].includes(words));
  const columns = payload.columns.filter((column) => words && column.name.toLowerCase().includes(words));
  columns.sort((a, b) => a.name.length - b.name.length);
  const buttons = columns.slice(0, 12).map((column) => element("button", { onclick: () => colourBy(column) }, `Colour by ${column.name}`));
  $("matches").replaceChildren(words ? `${rows.length.toLocaleString("en")} matching ${rows.length === 1 ? "sample" : "samples"}. ` : "", ...buttons);
  select(rows);
}

// Colouring

const setPalette = (settings) => state.views.forEach((view) => view.mapper.setv(settings));

function classColours(column) {
  const sizes = column.levels.map(() => 0);
  for (const code of column.values) if (code >= 0) sizes[code]++;
  const palette = column.levels.length <= FEW.length ? FEW : MANY;
  const largest = [...sizes.keys()].sort((a, b) => sizes[b] - sizes[a]).slice(0, palette.length).sort((a, b) => a - b);
  const places = new Map(largest.map((code, place) => [code, place]));
  const others = column.levels.length - largest.length;
  $("legend").replaceChildren(
    ...largest.map((code, place) =>
      element("button", { onclick: () => select(rowsWhere((row) => column.values[row] === code)) },
        swatch(palette[place]), `${column.levels[code]} `, element("small", {}, `(${sizes[code].toLocaleString("en")})`))),
    ...(others ? [swatch(GREY), `${others.toLocaleString("en")} smaller classes`] : []));
  setPalette({ palette, low: -0.5, high: palette.length - 0.5 });
  return column.values.map((code) => places.get(code) ?? NaN);
}

function numberColours(column) {
  // The outer hundredths would otherwise take most of the colours.
  const sorted = column.values.slice(0, payload.drawn).filter(Number.isFinite).sort();
  const trimmed = Math.floor(sorted.length / 100);
  const cut = sorted[trimmed] < sorted.at(-1 - trimmed) ? trimmed : 0;
  const [low, high] = [sorted[cut] ?? 0, sorted.at(-1 - cut) ?? 0];
  $("legend").replaceChildren(`${column.name}: from ${spelled(column, low)}`, swatch(`linear-gradient(to right, ${RAMP})`, "bar"), `to ${spelled(column, high)}`);
  setPalette({ palette: RAMP, low, high: high > low ? high : low + 1 });
  return column.values;
}

async function colourBy(column) {
  state.wanted = column;
  await unpack(column);
  if (column.group === "Features") await follow(column);
  if (state.wanted !== column) return;
  state.colour = column;
  $("colour").value = payload.columns.indexOf(column);
  state.shades = column.levels ? classColours(column) : numberColours(column);
  state.views.forEach(drawPoints);
  listSelection();
}

// Drawing

function makePlot(parent, options) {
  const plot = Bokeh.Plotting.figure({ sizing_mode: "stretch_both", toolbar_location: "above", min_border: 6, ...options });
  plot.toolbar.logo = null;
  plot.xgrid.grid_line_color = plot.ygrid.grid_line_color = null;
  return [plot, () => Bokeh.Plotting.show(plot, parent)];
}

function makeView(name, x, y, options) {
  const parent = document.querySelector(`[data-view=${name}] .plot`);
  const selectors = [new Bokeh.LassoSelectTool({ renderers: [] }), new Bokeh.BoxSelectTool({ renderers: [] })];
  const [plot, show] = makePlot(parent, { tools: [...selectors, "pan", "box_zoom", "wheel_zoom", "reset", "save"], ...options });
  // On a touch screen a drag scrolls the page, until a tool is chosen.
  plot.toolbar.setv({ active_drag: matchMedia("(pointer: coarse)").matches ? null : selectors[0], active_scroll: null });
  const source = () => new Bokeh.ColumnDataSource({ data: { x: [], y: [], shade: [] } });
  const mapper = new Bokeh.LinearColorMapper({ palette: [FEW[0]], low: 0, high: 1, nan_color: GREY });
  const view = { name, plot, show, x, y, mapper, points: source(), chosen: source() };
  const size = Math.min(10, Math.max(2.5, 190 / Math.sqrt(payload.drawn)));
  const common = { x: { field: "x" }, y: { field: "y" }, fill_color: { field: "shade", transform: mapper } };
  view.dots = plot.scatter({ ...common, source: view.points, size, line_color: null }).glyph;
  view.marks = plot.scatter({ ...common, source: view.chosen, size, line_color: "black", level: "annotation" }).glyph;

  const point = (event) => showTooltip(nearest(view, event), parent.getBoundingClientRect(), event);
  plot.on_event("mousemove", point);
  plot.on_event("mouseleave", () => ($("tooltip").hidden = true));
  plot.on_event("tap", (event) => {
    select([nearest(view, event)].filter((row) => row >= 0));
    point(event);
  });
  plot.on_event("selectiongeometry", ({ geometry, final }) => {
    if (final) select(rowsWhere((row) => inside(geometry, view.x[row], view.y[row])));
  });
  state.views.push(view);
  return view;
}

function drawPoints(view) {
  const drawn = (values) => values.slice(0, payload.drawn);
  view.points.data = { x: drawn(view.x), y: drawn(view.y), shade: drawn(state.shades) };
  drawSelection(view);
}

function drawSelection(view) {
  const rows = state.selected.slice(0, payload.drawn);
  const pick = (values) => Float64Array.from(rows, (row) => values[row]);
  const few = rows.length <= LISTED_ROWS;
  view.dots.fill_alpha = rows.length ? 0.15 : 0.8;
  view.marks.setv({ size: few ? 12 : view.dots.size, line_alpha: few ? 1 : 0 });
  view.chosen.data = { x: pick(view.x), y: pick(view.y), shade: pick(state.shades) };
}

async function makePlane(name, { x, y, lines, roots }) {
  const view = makeView(name, await unpack(x), await unpack(y), { match_aspect: true, x_axis_type: null, y_axis_type: null });
  if (!lines) return;
  view.plot.multi_line({ xs: lines[0], ys: lines[1], line_color: "#1d232a", line_width: 1.5 });
  view.plot.scatter({ x: roots[0], y: roots[1], size: 18, fill_color: null, line_color: "#1d232a", line_width: 2.5 });
}

async function makeTrend() {
  const { lineages } = payload.trends;
  // A lineage that is named for a class takes that class's colour.
  const known = payload.labelled ? payload.columns[0].levels : [];
  const palette = known.length <= FEW.length && lineages.length <= FEW.length ? FEW : MANY;
  const places = lineages.map((name) => known.indexOf(name));
  const free = [...MANY.keys()].filter((place) => !places.includes(place));
  const colours = places.map((place) => palette[(place < 0 ? (free.shift() ?? 0) : place) % palette.length]);
  const times = await unpack(find("Results", "pseudotime"));
  const view = makeView("trend", times, times, { x_axis_label: "pseudotime" });
  view.curves = new Bokeh.ColumnDataSource({ data: { xs: [], ys: [], colour: [] } });
  view.colours = colours;
  const lines = { xs: { field: "xs" }, ys: { field: "ys" }, source: view.curves };
  view.plot.multi_line({ ...lines, line_color: "white", line_width: 6 });
  view.plot.multi_line({ ...lines, line_color: { field: "colour" }, line_width: 3 });
  const first = document.querySelector("[data-kind=lineage] .feature");
  await follow(find("Features", first?.value) ?? payload.columns.find((column) => column.group === "Features"));
}

async function follow(column) {
  const view = state.views.find(({ name }) => name === "trend");
  if (!view || !column) return;
  const { time, lineages, curves } = payload.trends;
  const packed = curves.find(([name]) => name === column.name)?.[1];
  const [values, heights] = [await unpack(column), packed && (await unpack(packed))];
  const shown = packed ? lineages : [];
  [state.trend, view.y] = [column, values];
  view.curves.data = {
    xs: shown.map(() => time),
    ys: shown.map((_, i) => heights.slice(i * time.length, (i + 1) * time.length)),
    colour: view.colours.slice(0, shown.length),
  };
  $("lineages").replaceChildren(element("b", {}, column.name), packed ? ": " : " (the page has no room for its trend)",
    ...shown.map((name, i) => element("span", {}, swatch(view.colours[i]), name)));
}

function drawScales({ radii, dimensions, intervals }) {
  const y_range = [0, 1.1 * Math.max(payload.dimension, ...dimensions)];
  const [plot, show] = makePlot($("scales"), { tools: [], toolbar_location: null, x_axis_type: "log", x_axis_label: "radius", y_axis_label: "dimension", y_range });
  const known = (values) => values.map((value) => value ?? NaN);
  const [x, y] = [known(radii), known(dimensions)];
  plot.xaxis.formatter = new Bokeh.BasicTickFormatter();
  plot.varea({ x, y1: known(intervals.map((ends) => ends[0])), y2: known(intervals.map((ends) => ends[1])), fill_color: FEW[0], fill_alpha: 0.2 });
  plot.line({ x, y, line_color: FEW[0], line_width: 2 });
  plot.scatter({ x, y, size: 6, color: FEW[0] });
  plot.line({ x, y: x.map(() => payload.dimension), line_color: "#1d232a", line_dash: "dashed" });
  return show();
}

function connectControls() {
  for (const group of ["Labels", "Results", "Features"]) {
    const members = [...payload.columns.entries()].filter(([, column]) => column.group === group);
    members.sort(([, a], [, b]) => (a.place ?? 0) - (b.place ?? 0));
    const options = element("optgroup", { label: group });
    for (const [i, column] of members) options.append(new Option(column.name, i));
    if (members.length) $("colour").append(options);
  }
  $("colour").value = payload.columns.indexOf(state.colour);
  $("colour").onchange = () => colourBy(payload.columns[$("colour").value]);
  $("search").oninput = search;
  $("clear").onclick = () => {
    $("search").value = "";
    search();
  };
  addEventListener("scroll", () => ($("tooltip").hidden = true));
  for (const button of document.querySelectorAll("button.feature")) {
    const column = find("Features", button.value);
    button.disabled = !column;
    button.onclick = () => colourBy(column).then(() => $("controls").scrollIntoView());
  }
  for (const button of document.querySelectorAll("button.members")) {
    button.onclick = async () => {
      const column = find("Results", button.name);
      await colourBy(column);
      select(rowsWhere((row) => column.levels[column.values[row]] === button.value));
      $("controls").scrollIntoView();
    };
  }
}

async function start() {
  const group = (name) => payload.columns.filter((column) => column.group === name);
  const results = group("Results").filter(({ name }) => !name.startsWith("fate "));
  state.described = [...group("Labels").slice(0, HOVER_FEATURES), ...results, ...group("Features").slice(0, HOVER_FEATURES)];
  state.names = await (await inflate(payload.names)).json();
  state.shades = new Float64Array(payload.rows);
  await Promise.all(state.described.map(unpack));
  for (const [name, view] of Object.entries(payload.views)) await makePlane(name, view);
  if (payload.trends) await makeTrend();
  // The first colouring is the first that tells points apart.
  const preferred = [payload.labelled && payload.columns[0], ...["segment", "pseudotime", "local dimension"].map((name) => find("Results", name)), ...payload.columns];
  const first = preferred.find((column) => column && column.levels?.length !== 1);
  if (first) await colourBy(first);
  else state.views.forEach(drawPoints);
  await Promise.all(state.views.map((view) => view.show()));
  connectControls();
  if (payload.scales) await drawScales(payload.scales);
  document.body.dataset.ready = Math.round(performance.now());
}

start();
