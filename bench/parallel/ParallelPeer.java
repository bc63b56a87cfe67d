import io.confluent.parallelconsumer.ParallelConsumer;
import io.confluent.parallelconsumer.ParallelConsumerOptions;
import io.confluent.parallelconsumer.ParallelStreamProcessor;
import io.confluent.parallelconsumer.reactor.ReactorProcessor;
import java.nio.ByteBuffer;
import java.time.Duration;
import java.util.List;
import java.util.Map;
import java.util.UUID;
import java.util.concurrent.TimeUnit;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.common.serialization.ByteArrayDeserializer;
import org.apache.kafka.common.serialization.ByteBufferDeserializer;
import reactor.core.publisher.Mono;
import reactor.core.scheduler.Schedulers;

/** Confluent's Parallel Consumer in key order: a warm-up, then one measured run for each of its settings. */
public final class ParallelPeer {
    /** For an empty handler `concurrency` is its threads, and `buffer` the records that it keeps ahead of them. */
    private record Setting(int concurrency, int buffer) {}

    private ParallelPeer() {}

    public static void main(String[] arguments) throws Exception {
        Job job = Job.of(arguments);
        List<Setting> settings = job.callMillis() > 0
                ? List.of(new Setting(job.concurrency(), 2 * job.concurrency()))
                : List.of(new Setting(2, 10_000), new Setting(1, 10_000), new Setting(16, 50_000));
        for (long start = System.nanoTime(); System.nanoTime() - start < TimeUnit.SECONDS.toNanos(6); ) {
            run(job, settings.get(0));
        }
        for (Setting setting : settings) {
            run(job, setting).print("concurrency " + setting.concurrency);
        }
        System.exit(0);
    }

    private static Meter run(Job job, Setting setting) throws InterruptedException {
        Meter meter = new Meter(job.records());
        // Its keys are compared with `equals`, which arrays lack.
        var kafka = new KafkaConsumer<>(Map.of("bootstrap.servers", job.brokers(), "group.id", "parallel-" + UUID.randomUUID(),
                "auto.offset.reset", "earliest", "enable.auto.commit", false, "isolation.level", "read_committed",
                "receive.buffer.bytes", -1, "fetch.max.bytes", 4 << 20, "max.poll.records", 10_000),
                new ByteBufferDeserializer(), new ByteArrayDeserializer());
        var options = ParallelConsumerOptions.<ByteBuffer, byte[]>builder().consumer(kafka)
                .ordering(ParallelConsumerOptions.ProcessingOrder.KEY)
                .maxConcurrency(setting.concurrency).messageBufferSize(setting.buffer).build();
        ParallelConsumer<ByteBuffer, byte[]> consumer;
        if (job.callMillis() > 0) {
            var reactive = new ReactorProcessor<>(options, Schedulers::immediate);
            reactive.subscribe(List.of(job.topic()));
            reactive.react(poll -> Mono.delay(Duration.ofMillis(job.callMillis())).doOnNext(tick -> meter.count()));
            consumer = reactive;
        } else {
            var threaded = ParallelStreamProcessor.createEosStreamProcessor(options);
            threaded.subscribe(List.of(job.topic()));
            threaded.poll(poll -> meter.count());
            consumer = threaded;
        }
        meter.await();
        consumer.closeDontDrainFirst();
        return meter;
    }
}
