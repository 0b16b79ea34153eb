/* A boot sector: enters 64-bit mode with AVX-512 on, and calls the function at START. */
  .code16
  .globl _start
_start:
  cli
  xor %ax, %ax
  mov %ax, %ds
  in $0x92, %al            /* reach memory above 1 MB */
  or $2, %al
  out %al, $0x92
  lgdt segments_pointer
  mov $0x40620, %eax       /* PAE, SSE and XSAVE */
  mov %eax, %cr4
  mov $PAGE_TABLES, %eax
  mov %eax, %cr3
  mov $0xc0000080, %ecx    /* long mode */
  rdmsr
  or $0x100, %eax
  wrmsr
  mov $0x80000033, %eax    /* protection and paging */
  mov %eax, %cr0
  ljmp $8, $long_mode

  .code64
long_mode:
  mov $STACK, %rsp
  xor %ecx, %ecx
  xor %edx, %edx
  mov $0xe7, %eax          /* the x87, SSE, AVX and AVX-512 registers */
  xsetbv
  mov $START, %eax
  call *%rax

  .align 8
segments:
  .quad 0, 0x00af9a000000ffff
segments_pointer:
  .word 15
  .long segments
  .org 510
  .word 0xaa55
