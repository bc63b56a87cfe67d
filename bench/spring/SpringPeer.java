import java.nio.ByteBuffer;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.UUID;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.Executors;
import java.util.concurrent.ScheduledExecutorService;
import java.util.concurrent.TimeUnit;
import java.util.function.Consumer;
import org.apache.kafka.clients.admin.Admin;
import org.apache.kafka.clients.admin.AlterConfigOp;
import org.apache.kafka.clients.admin.AlterConfigOp.OpType;
import org.apache.kafka.clients.admin.ConfigEntry;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.apache.kafka.common.config.ConfigResource;
import org.apache.kafka.common.serialization.ByteArrayDeserializer;
import org.apache.kafka.common.serialization.ByteArraySerializer;
import org.springframework.context.annotation.AnnotationConfigApplicationContext;
import org.springframework.context.annotation.Configuration;
import org.springframework.kafka.KafkaException;
import org.springframework.kafka.annotation.EnableKafka;
import org.springframework.kafka.annotation.KafkaListener;
import org.springframework.kafka.config.ConcurrentKafkaListenerContainerFactory;
import org.springframework.kafka.config.KafkaListenerEndpointRegistry;
import org.springframework.kafka.core.DefaultKafkaConsumerFactory;
import org.springframework.kafka.core.DefaultKafkaProducerFactory;
import org.springframework.kafka.core.DefaultShareConsumerFactory;
import org.springframework.kafka.core.KafkaAdmin;
import org.springframework.kafka.core.KafkaTemplate;
import org.springframework.kafka.listener.BackOffHandler;
import org.springframework.kafka.listener.BatchMessageListener;
import org.springframework.kafka.listener.ConcurrentMessageListenerContainer;
import org.springframework.kafka.listener.ContainerProperties;
import org.springframework.kafka.listener.DeadLetterPublishingRecoverer;
import org.springframework.kafka.listener.DefaultErrorHandler;
import org.springframework.kafka.listener.MessageListener;
import org.springframework.kafka.listener.ShareKafkaMessageListenerContainer;
import org.springframework.kafka.retrytopic.DeadLetterPublishingRecovererFactory;
import org.springframework.kafka.retrytopic.RetryTopicConfiguration;
import org.springframework.kafka.retrytopic.RetryTopicConfigurationBuilder;
import org.springframework.kafka.retrytopic.RetryTopicConfigurationSupport;
import org.springframework.kafka.transaction.KafkaTransactionManager;
import org.springframework.scheduling.concurrent.ThreadPoolTaskScheduler;
import org.springframework.util.backoff.FixedBackOff;

/**
 * Spring Kafka on one workload: a warm-up, then one measured run, printed as JSON, for each number of consumers.
 *
 * <p>Arguments: workload, brokers, topic, records, concurrency, the milliseconds of a call, and the numbers of
 * consumers with commas.
 */
public final class SpringPeer {
    private SpringPeer() {}

    public static void main(String[] arguments) throws Exception {
        Job job = Job.of(arguments);
        String[] candidates = arguments[6].split(",");
        for (long start = System.nanoTime(); System.nanoTime() - start < TimeUnit.SECONDS.toNanos(6); ) {
            run(job, Integer.parseInt(candidates[0]));
        }
        for (String consumers : candidates) {
            run(job, Integer.parseInt(consumers)).print(consumers + " consumers");
        }
        System.exit(0);
    }

    private static Meter run(Job job, int consumers) throws InterruptedException {
        Meter meter = new Meter(job.records());
        if (job.workload().equals("share")) {
            return runInShareGroup(job, consumers, meter);
        }
        Map<String, Object> config = new HashMap<>();
        config.put("bootstrap.servers", job.brokers());
        config.put("auto.offset.reset", "earliest");
        config.put("isolation.level", "read_committed");
        config.put("group.protocol", "consumer");
        config.put("receive.buffer.bytes", -1);
        config.put("fetch.max.bytes", 4 << 20);
        config.put("fetch.max.wait.ms", 100);
        config.put("max.poll.records", switch (job.workload()) {
            case "storm" -> 100;
            case "exactly-once" -> job.callMillis() > 0 ? job.concurrency() / consumers : 50_000;
            default -> job.callMillis() > 0 ? job.concurrency() / consumers : 10_000;
        });
        if (job.workload().equals("flaky")) {
            return runWithRetryTopics(job, consumers, config, meter);
        }
        ContainerProperties properties = new ContainerProperties(job.topic());
        properties.setGroupId("spring-" + UUID.randomUUID());
        properties.setSyncCommits(false);
        properties.setMicrometerEnabled(false);
        ScheduledExecutorService timer = Executors.newSingleThreadScheduledExecutor();
        var producers = job.workload().equals("exactly-once") ? transactionalProducers(job) : producers(job);
        var template = new KafkaTemplate<>(producers);
        if (producers.transactionCapable()) {
            properties.setKafkaAwareTransactionManager(new KafkaTransactionManager<>(producers));
        }
        properties.setMessageListener(switch (job.workload()) {
            case "clean" -> (MessageListener<byte[], byte[]>) record -> meter.count();
            case "io" -> (BatchMessageListener<byte[], byte[]>) records -> fanOutByKey(job, records, timer, meter::count);
            case "exactly-once" -> (BatchMessageListener<byte[], byte[]>) records -> {
                if (job.callMillis() > 0) {
                    fanOutByKey(job, records, timer, () -> {});
                }
                for (ConsumerRecord<byte[], byte[]> record : records) {
                    template.send(job.topic() + "-out", record.key(), record.value());
                    meter.count();
                }
            };
            case "storm" -> (MessageListener<byte[], byte[]>) record -> {
                throw new IllegalArgumentException("the record is invalid");
            };
            default -> throw new IllegalArgumentException(job.workload());
        });
        var factory = new DefaultKafkaConsumerFactory<>(config, new ByteArrayDeserializer(), new ByteArrayDeserializer());
        var container = new ConcurrentMessageListenerContainer<>(factory, properties);
        container.setConcurrency(consumers);
        if (!producers.transactionCapable()) {
            container.setCommonErrorHandler(deadLettering(template, meter));
        }

        container.pause();
        container.start();
        measure(List.of(container), meter);
        container.stop();
        producers.destroy();
        timer.shutdown();
        return meter;
    }

    /** Calls wait until every consumer has joined, so that no rebalance falls into the time. */
    private static Meter runInShareGroup(Job job, int consumers, Meter meter) throws InterruptedException {
        String group = "spring-" + UUID.randomUUID();
        try (Admin admin = Admin.create(Map.of("bootstrap.servers", job.brokers()))) {
            var changes = Map.of("share.auto.offset.reset", "earliest", "share.heartbeat.interval.ms", "2000").entrySet()
                    .stream().map(it -> new AlterConfigOp(new ConfigEntry(it.getKey(), it.getValue()), OpType.SET));
            admin.incrementalAlterConfigs(Map.of(new ConfigResource(ConfigResource.Type.GROUP, group), changes.toList()))
                    .all().toCompletionStage().toCompletableFuture().join();
        }
        // Without the strict limit a consumer gets a whole producer batch, and its locks expire.
        var factory = new DefaultShareConsumerFactory<byte[], byte[]>(Map.of("bootstrap.servers", job.brokers(),
                "share.acquire.mode", "record_limit", "max.poll.records", 50, "fetch.max.wait.ms", 100,
                "key.deserializer", ByteArrayDeserializer.class, "value.deserializer", ByteArrayDeserializer.class));
        CountDownLatch joined = new CountDownLatch(1);
        ContainerProperties properties = new ContainerProperties(job.topic());
        properties.setGroupId(group);
        properties.setSyncShareCommits(false);
        properties.setMicrometerEnabled(false);
        properties.setMessageListener((MessageListener<byte[], byte[]>) record -> {
            try {
                joined.await();
                Thread.sleep(job.callMillis());
            } catch (InterruptedException interrupted) {
                throw new IllegalStateException(interrupted);
            }
            meter.count();
        });
        var container = new ShareKafkaMessageListenerContainer<>(factory, properties);
        container.setConcurrency(consumers);
        container.start();
        Thread.sleep(7000);
        joined.countDown();
        meter.await();
        container.stop();
        return meter;
    }

    /** The containers are paused until every consumer has its share, so that no rebalance falls into the time. */
    private static void measure(List<ConcurrentMessageListenerContainer<?, ?>> containers, Meter meter)
            throws InterruptedException {
        while (containers.stream().flatMap(container -> container.getContainers().stream())
                .anyMatch(child -> child.getAssignedPartitions() == null || child.getAssignedPartitions().isEmpty())) {
            Thread.sleep(20);
        }
        Thread.sleep(1500);
        containers.forEach(ConcurrentMessageListenerContainer::resume);
        meter.await();
    }

    /** One record in a hundred fails once, and one in a thousand is invalid. */
    public record Flaky(String topic, String group, Meter meter) {
        @KafkaListener(topics = "#{__listener.topic()}", groupId = "#{__listener.group()}", autoStartup = "false")
        public void listen(ConsumerRecord<byte[], byte[]> record) {
            boolean isFirstCall = record.topic().equals(topic);
            if (isFirstCall && record.offset() % 100 == 7) {
                throw new IllegalStateException("the call failed");
            }
            meter.count();
            if (isFirstCall && record.offset() % 1000 == 500) {
                throw new IllegalArgumentException("the record is invalid");
            }
        }
    }

    @EnableKafka
    @Configuration(proxyBeanMethods = false)
    public static class RetryTopics extends RetryTopicConfigurationSupport {
        @Override
        protected void configureCustomizers(CustomizersConfigurer customizers) {
            customizers.customizeErrorHandler(handler -> {
                handler.setSeekAfterError(false);
                handler.setLogLevel(KafkaException.Level.TRACE);
            });
            customizers.customizeDeadLetterPublishingRecoverer(recoverer -> {
                recoverer.setVerifyPartition(false);
                recoverer.excludeHeader(DeadLetterPublishingRecoverer.HeaderNames.HeadersToAdd.EX_STACKTRACE);
            });
        }

        @Override
        protected Consumer<DeadLetterPublishingRecovererFactory> configureDeadLetterPublishingContainerFactory() {
            return DeadLetterPublishingRecovererFactory::neverLogListenerException;
        }
    }

    /** Spring's retry topics, which don't keep key order. The last wait is taken off the time, as it is for resurge. */
    private static Meter runWithRetryTopics(Job job, int consumers, Map<String, Object> config, Meter meter)
            throws InterruptedException {
        String group = "spring-" + UUID.randomUUID();
        var producers = producers(job);
        var template = new KafkaTemplate<>(producers);
        var factory = new ConcurrentKafkaListenerContainerFactory<byte[], byte[]>();
        factory.setConsumerFactory(
                new DefaultKafkaConsumerFactory<>(config, new ByteArrayDeserializer(), new ByteArrayDeserializer()));
        factory.setConcurrency(consumers);
        factory.getContainerProperties().setSyncCommits(false);
        factory.getContainerProperties().setMicrometerEnabled(false);
        factory.getContainerProperties().setPollTimeout(50);
        int partitions = template.partitionsFor(job.topic()).size();
        try (var context = new AnnotationConfigApplicationContext()) {
            context.registerBean("kafkaListenerContainerFactory", ConcurrentKafkaListenerContainerFactory.class, () -> factory);
            context.registerBean(KafkaAdmin.class, () -> new KafkaAdmin(Map.of("bootstrap.servers", job.brokers())));
            context.registerBean(ThreadPoolTaskScheduler.class, ThreadPoolTaskScheduler::new);
            context.registerBean(RetryTopicConfiguration.class, () -> RetryTopicConfigurationBuilder.newInstance()
                    .fixedBackOff(1000).maxAttempts(2).notRetryOn(IllegalArgumentException.class).traversingCauses()
                    .retryTopicSuffix("-" + group).autoCreateTopicsWith(partitions, (short) 1)
                    .autoStartDltHandler(false).create(template));
            context.registerBean(Flaky.class, () -> new Flaky(job.topic(), group, meter));
            context.register(RetryTopics.class);
            context.refresh();
            List<ConcurrentMessageListenerContainer<?, ?>> containers = new ArrayList<>();
            for (var container : context.getBean(KafkaListenerEndpointRegistry.class).getListenerContainers()) {
                if (!container.getGroupId().endsWith("-dlt")) {
                    container.pause();
                    container.start();
                    containers.add((ConcurrentMessageListenerContainer<?, ?>) container);
                }
            }
            measure(containers, meter);
        }
        producers.destroy();
        meter.nanos -= TimeUnit.SECONDS.toNanos(1);
        return meter;
    }

    private static DefaultKafkaProducerFactory<byte[], byte[]> producers(Job job) {
        return new DefaultKafkaProducerFactory<>(Map.of("bootstrap.servers", job.brokers(), "linger.ms", 0),
                new ByteArraySerializer(), new ByteArraySerializer());
    }

    private static DefaultKafkaProducerFactory<byte[], byte[]> transactionalProducers(Job job) {
        var producers = new DefaultKafkaProducerFactory<>(
                Map.of("bootstrap.servers", job.brokers(), "linger.ms", 5, "batch.size", 256 << 10, "retry.backoff.ms", 5,
                        "send.buffer.bytes", -1),
                new ByteArraySerializer(), new ByteArraySerializer());
        producers.setTransactionIdPrefix("spring-" + UUID.randomUUID());
        return producers;
    }

    /** Spring's way to slow calls in key order: a poll's keys run side by side, and the listener waits for all. */
    private static void fanOutByKey(Job job, List<ConsumerRecord<byte[], byte[]>> records, ScheduledExecutorService timer,
            Runnable ended) {
        Map<ByteBuffer, CompletableFuture<Void>> lanes = new HashMap<>(2 * records.size());
        for (ConsumerRecord<byte[], byte[]> record : records) {
            lanes.compute(ByteBuffer.wrap(record.key()), (key, earlier) ->
                    earlier == null ? call(job, timer, ended) : earlier.thenCompose(done -> call(job, timer, ended)));
        }
        CompletableFuture.allOf(lanes.values().toArray(CompletableFuture<?>[]::new)).join();
    }

    private static CompletableFuture<Void> call(Job job, ScheduledExecutorService timer, Runnable ended) {
        CompletableFuture<Void> answer = new CompletableFuture<>();
        timer.schedule(() -> {
            ended.run();
            answer.complete(null);
        }, job.callMillis(), TimeUnit.MILLISECONDS);
        return answer;
    }

    private static DefaultErrorHandler deadLettering(KafkaTemplate<byte[], byte[]> template, Meter meter) {
        DeadLetterPublishingRecoverer recoverer = new DeadLetterPublishingRecoverer(template);
        recoverer.setVerifyPartition(false);
        recoverer.excludeHeader(DeadLetterPublishingRecoverer.HeaderNames.HeadersToAdd.EX_STACKTRACE);
        DefaultErrorHandler handler = new DefaultErrorHandler((record, error) -> {
            recoverer.accept(record, error);
            meter.count();
        }, new FixedBackOff(0, 0), new BackOffHandler() {});
        handler.setSeekAfterError(false);
        handler.setLogLevel(KafkaException.Level.TRACE);
        return handler;
    }
}
