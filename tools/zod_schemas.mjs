// Writes tests/fixtures/zod_schemas.json: what Zod makes of common types, and values that it accepts.
//
//   cd "$(mktemp -d)" && npm install zod@4 zod-to-json-schema
//   node --input-type=module < $REPO/tools/zod_schemas.mjs > $REPO/tests/fixtures/zod_schemas.json
import * as z4 from "zod/v4";
import * as z3 from "zod/v3";
import { zodToJsonSchema } from "zod-to-json-schema";

const UUID = "123e4567-e89b-42d3-a456-426614174000";
const pet = (z, kind) => z.object({ kind: z.literal(kind), age: z.number().int() });

// Each is a type, then values of it.
const shared = (z) => {
  const tree = z.lazy(() => z.object({ leaves: z.array(tree) }));
  const place = z.object({ city: z.string() });
  return {
    discriminated: [z.discriminatedUnion("kind", [pet(z, "cat"), pet(z, "dog")]), { kind: "dog", age: 3 }],
    union: [z.union([z.string(), z.number(), z.boolean()]), "a", 1.5, true],
    optional: [z.object({ a: z.string().optional(), b: z.number().nullish() }), {}, { a: "x", b: null }],
    recursive: [tree, { leaves: [{ leaves: [] }] }],
    reused: [z.object({ from: place, to: place }), { from: { city: "a" }, to: { city: "b" } }],
    reused_value: [
      z.object({ all: z.record(z.enum(["a"]), place), best: place }),
      { all: { a: { city: "a" } }, best: { city: "b" } },
    ],
    tuple: [z.tuple([z.string(), z.number()]).rest(z.boolean()), ["a", 1, true]],
    record: [z.record(z.string(), z.number()), { a: 1 }],
    record_enum: [z.record(z.enum(["a", "b"]), z.number()), { a: 1, b: 2 }],
    record_regex: [z.record(z.string().regex(/^x[0-9]$/), z.boolean()), { x1: true }],
    record_length: [z.record(z.string().min(2).max(3), z.boolean()), { ab: true }],
    record_uuid: [z.record(z.string().uuid(), z.boolean()), { [UUID]: true }],
    intersection: [z.intersection(z.object({ a: z.boolean() }), z.object({ b: z.null() })), { a: true, b: null }],
    catchall: [z.object({ a: z.null() }).catchall(z.boolean()), { a: null, b: true }],
    bounds: [z.number().gt(0).lte(1).multipleOf(0.25), 0.75],
    affixes: [z.string().startsWith("a-").endsWith(".").includes("/"), "a-/b."],
    password: [z.string().regex(/^(?=.*[A-Z])(?=.*\d)(?!.*\s).{4,8}$/), "abC1"],
    escapes: [z.string().regex(/^[\w-.]+\/[^]\u00e9[[\]]$/), "a-.b/\né]"],
    boundary: [z.string().regex(/\bcat\b/), "a cat"],
    email: [z.string().email(), "ada.l@example.com"],
    url: [z.string().url(), "https://example.com/a?b=c"],
    uuid: [z.string().uuid(), UUID],
    datetime: [z.string().datetime({ offset: true }), "2024-02-29T12:00:00Z"],
    date: [z.string().date(), "2024-02-29"],
    duration: [z.string().duration(), "P1DT2H"],
    base64: [z.string().base64(), "aGk="],
    nanoid: [z.string().nanoid(), "V1StGXR8_Z5jdHi6B-myT"],
    ulid: [z.string().ulid(), "01ARZ3NDEKTSV4RRFFQ69G5FAV"],
    never: [z.object({ a: z.never().optional(), b: z.any() }), { b: [1] }],
  };
};
const only3 = { set: [z3.set(z3.enum(["a", "b"]))], ip: [z3.string().ip(), "10.0.0.1"] };
const only4 = {
  partial_record: [z4.partialRecord(z4.enum(["a", "b"]), z4.number()), { b: 2 }],
  xor: [z4.xor([z4.number().min(0), z4.number().max(9)]), 10],
  template: [z4.templateLiteral([z4.number().int(), z4.enum(["px", "em"])]), "12px"],
  json: [z4.json(), { a: [1, null] }],
  time: [z4.iso.time(), "12:30:00"],
  hostname: [z4.hostname(), "example.com"],
  ipv4: [z4.ipv4(), "10.0.0.1"],
  ipv6: [z4.ipv6(), "::1"],
  cidr: [z4.cidrv4(), "10.0.0.0/8"],
  e164: [z4.e164(), "+4712345678"],
  jwt: [z4.jwt()],
};

const lines = [];
for (const [version, types, convert] of [
  ["zod3", { ...shared(z3), ...only3 }, zodToJsonSchema],
  ["zod4", { ...shared(z4), ...only4 }, z4.toJSONSchema],
]) {
  for (const [name, [type, ...valid]] of Object.entries(types)) {
    valid.forEach((value) => type.parse(value));
    lines.push(`"${version}-${name}": ${JSON.stringify({ schema: convert(type), valid })}`);
  }
}
console.log(`{\n${lines.join(",\n")}\n}`);
