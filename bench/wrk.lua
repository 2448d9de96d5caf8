-- Sends numbered POST requests and writes down every answer. wrk.py describes the arguments.
local templates, answers, first, cycle = {}, nil, 0, 0
local only_thread
sent = 0

function setup(thread)
  only_thread = thread
end

function init(arguments)
  for line in io.lines(arguments[1]) do
    local before, after = line:match("^(.*){serial}(.*)$")
    templates[#templates + 1] = {before, after}
  end
  answers = assert(io.open(arguments[2], "wb"))
  first, cycle = tonumber(arguments[3]), tonumber(arguments[4])
end

function request()
  local serial = first + (cycle > 0 and sent % cycle or sent)
  sent = sent + 1
  local template = templates[serial % #templates + 1]
  wrk.headers["Idempotency-Key"] = string.format("%08x-0000-4000-8000-%012d", serial % 2^21 * 2654435761 % 2^32, serial)
  return wrk.format("POST", nil, wrk.headers, template[1] .. serial .. template[2])
end

function response(status, _, body)
  answers:write(status, " ", body or "", "\0")
end

function done(summary, latency)
  local errors = summary.errors
  io.write(string.format(
    '\n{"sent": %d, "seconds": %f, "p50_ms": %f, "p99_ms": %f, "socket_errors": %d}\n',
    only_thread:get("sent"), summary.duration / 1e6, latency:percentile(50) / 1e3, latency:percentile(99) / 1e3,
    errors.connect + errors.read + errors.write + errors.timeout))
end
