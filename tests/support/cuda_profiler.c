/* Stands in for the few functions of libcudart and libcupti that the agent calls. */

#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static int say(const char *line) { return write(1, line, strlen(line)) < 0; }

int cudaProfilerStart(void) { return say("cudaProfilerStart\n"); }

int cudaProfilerStop(void) { return say("cudaProfilerStop\n"); }

int cuptiGetVersion(uint32_t *version) {
  *version = atoi(getenv("CUPTI_API_VERSION"));
  return 0;
}
