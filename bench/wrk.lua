-- The request that the binary sends for a record of the given size.
function init(arguments)
  wrk.method = "POST"
  wrk.body = string.rep("x", tonumber(arguments[1]))
  wrk.headers["Content-Type"] = "application/octet-stream"
  wrk.headers["Idempotency-Key"] = "0123456789abcdef-3-12345-1798761600000"
  for name, value in pairs({ Topic = "bench-1", Partition = 3, Offset = 12345, Timestamp = "1798761600000", Attempt = 1, Key = "key-12345" }) do
    wrk.headers["Resurge-" .. name] = tostring(value)
  end
end
