import com.sun.management.OperatingSystemMXBean;
import java.io.IOException;
import java.lang.management.ManagementFactory;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Locale;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.atomic.AtomicLong;

/** Times a peer's run from its first record to its last, so that joining the group doesn't count. */
final class Meter {
    static final OperatingSystemMXBean SYSTEM = (OperatingSystemMXBean) ManagementFactory.getOperatingSystemMXBean();

    private final long records;
    private final AtomicLong ended = new AtomicLong();
    private final CountDownLatch done = new CountDownLatch(1);
    volatile long nanos;
    private volatile long cpuNanos;
    double p99Seconds;
    double idleCores;

    Meter(long records) {
        this.records = records;
    }

    void count() {
        long count = ended.incrementAndGet();
        if (count == 1 || count == records) {
            nanos = System.nanoTime() - nanos;
            cpuNanos = SYSTEM.getProcessCpuTime() - cpuNanos;
        }
        if (count == records) {
            done.countDown();
        }
    }

    void await() throws InterruptedException {
        if (!done.await(20, TimeUnit.MINUTES)) {
            throw new IllegalStateException("only " + ended + " records ended");
        }
    }

    /** Prints the run as a line of JSON. */
    void print(String setting) throws IOException {
        long peakBytes = Files.readAllLines(Path.of("/proc/self/status")).stream().filter(line -> line.startsWith("VmHWM"))
                .mapToLong(line -> 1024 * Long.parseLong(line.replaceAll("\\D", ""))).findFirst().orElse(0);
        System.out.printf(Locale.ROOT,
                "{\"setting\":\"%s\",\"records\":%d,\"seconds\":%f,\"cpu_seconds\":%f,\"peak_bytes\":%d,"
                        + "\"p99_seconds\":%f,\"idle_cores\":%f}%n",
                setting, records, nanos / 1e9, cpuNanos / 1e9, peakBytes, p99Seconds, idleCores);
    }
}
