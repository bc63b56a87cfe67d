import java.io.IOException;
import org.springframework.http.ResponseEntity;
import org.springframework.web.bind.annotation.ExceptionHandler;
import org.springframework.web.bind.annotation.PostMapping;
import org.springframework.web.bind.annotation.RequestBody;
import org.springframework.web.bind.annotation.RequestHeader;
import org.springframework.web.bind.annotation.RestController;
import tools.jackson.core.JacksonException;
import tools.jackson.databind.json.JsonMapper;

/** Takes the place of a `@KafkaListener`. resurge POSTs each record to it. */
@RestController
public class OrdersController {
    public record Order(String id, long cents) {}

    /** The class with the `@KafkaListener` method. Its annotations can go once resurge has taken over. */
    public interface OrderListener {
        void listen(Order order, int attempt) throws IOException;
    }

    private final OrderListener listener;

    public OrdersController(OrderListener listener) {
        this.listener = listener;
    }

    @PostMapping("/orders")
    public void handle(@RequestBody byte[] value, @RequestHeader("Resurge-Attempt") int attempt) throws IOException {
        listener.listen(JsonMapper.shared().readValue(value, Order.class), attempt);
    }

    /** A value that doesn't parse is invalid. resurge's rules judge the rest by name. */
    @ExceptionHandler(Exception.class)
    public ResponseEntity<String> report(Exception error) {
        return ResponseEntity.status(error instanceof JacksonException ? 422 : 500)
                .header("Resurge-Error", error.getClass().getName())
                .body(error.getMessage());
    }
}
