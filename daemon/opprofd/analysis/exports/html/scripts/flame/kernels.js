// Short names for GPU kernels. Those of C++ run to a thousand letters, and differ anywhere.

const KERNELS = { whole: 72, head: 44, longestWord: 40 };
const TELLS_THE_WORK = /Functor|Ops\b|Impl\b|_kernel_(?!impl_nocast|traits)|_cuda\b/;

// Without a demangler, the names and the numbers in it are what can be read.
function unmangled(name) {
  const words = [];
  const next = /Li(\d+)E|S\w?_|(\d+)/g;
  for (let found; (found = next.exec(name)); ) {
    if (found[1]) words.push(found[1]);
    if (found[2]) words.push(name.slice(next.lastIndex, (next.lastIndex += Number(found[2]))));
  }
  return words.join(" ") || name;
}

function plainKernel(name) {
  if (name.startsWith("_Z")) return unmangled(name);
  let plain = name.replace(/^void |\(anonymous namespace\)::/g, "");
  // Lists of arguments go, from the inside out. A copy's name has a space before its brackets.
  for (let before; before !== plain; ) [before, plain] = [plain, plain.replace(/(?<=[\w>)])\([^()]*\)( const)?/g, "")];
  return plain.replace(/::(\{lambda#\d+\}|operator\b)/g, "").replace(/\w+::/g, "").replace(/(?<=[,>]) +(?=>)|(?<=,) /g, "");
}

// Each with the punctuation after it, so that together they are the name.
const kernelWords = (plain) =>
  (plain.match(/\w+\W*|\W+/g) ?? []).flatMap((word) => (word.length > KERNELS.longestWord ? word.match(/[^_]*_|[^_]+/g) : word));

// A long name keeps its start, the word that says what it computes, and each word at which it parts from another.
function kernelLabels(names) {
  const kernels = [...new Set(names)].sort().map((name) => {
    const plain = plainKernel(name);
    const words = kernelWords(plain);
    const kept = new Set([words.findLastIndex((word) => TELLS_THE_WORK.test(word))]);
    const room = plain.length <= KERNELS.whole ? Infinity : KERNELS.head;
    for (let i = 0, length = 0; i < words.length && length < room; length += words[i++].length) kept.add(i);
    return { name, words, kept };
  });
  for (const pending = [[kernels, 0]]; pending.length; ) {
    const [alike, at] = pending.pop();
    const groups = Map.groupBy(alike, ({ words }) => words[at]);
    if (groups.size > 1) for (const { kept } of alike) kept.add(at);
    for (const [word, group] of groups) if (word !== undefined && group.length > 1) pending.push([group, at + 1]);
  }
  const labelOf = ({ words, kept }) =>
    words.map((word, i) => (kept.has(i) ? word : kept.has(i - 1) ? "…" : "")).join("").replace(/[\s,_]+…/g, "…");
  return new Map([...Map.groupBy(kernels, labelOf)].flatMap(([label, twins]) =>
    twins.map(({ name }, i) => [name, twins.length > 1 ? `${label} #${i + 1}` : label || name])));
}

// Tables and the flame graph share one set of labels.
let knownKernels = new Map();

function knowKernels(names) {
  if (!names.every((name) => knownKernels.has(name))) knownKernels = kernelLabels([...knownKernels.keys(), ...names]);
}
