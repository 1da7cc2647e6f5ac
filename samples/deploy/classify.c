/* Classify a drawn 7 with a model from `neurun export-c`. c.sh builds it. */
#include <stdio.h>
#include <stdlib.h>

#include "digits.h"

int main(void) {
    static float image[28][28];
    float scores[10];
    for (int row = 6; row < 24; row++)
        for (int column = row < 9 ? 7 : 22 - row / 2; column < (row < 9 ? 21 : 25 - row / 2); column++)
            image[row][column] = 255;

    const void *inputs[] = {image};
    void *outputs[] = {scores};
    void *workspace = malloc(digits_workspace_bytes());
    if (!workspace || digits_run(workspace, inputs, outputs) != 0) return 1;
    free(workspace);

    int best = 0;
    for (int digit = 1; digit < 10; digit++)
        if (scores[digit] > scores[best]) best = digit;
    printf("It is a %d\n", best);
    return 0;
}
